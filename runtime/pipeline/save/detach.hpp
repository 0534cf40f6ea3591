// Copying a document's tensors, so that the live ones are free to change.
#pragma once

#include <functional>
#include <memory>

#include "formats/registry.hpp"
#include "storage/location.hpp"
#include "storage/posix/mapping.hpp"

namespace optstate::detail {

using MemorySource = std::function<std::shared_ptr<Mapping>(std::size_t size)>;

/// Turns the tensors into copies in the memory that it returns, except for those to `skip`.
std::shared_ptr<Mapping> detach_tensors(Document& document, const WorkOptions& work,
                                        const MemorySource& get_memory,
                                        const std::function<bool(const Value&)>& skip = {});

/// As writer_for(), but the result reads no live tensor.
Write detached_writer(Format format, const Location& path, Document document, const Labels& labels,
                      const WorkOptions& work);

}  // namespace optstate::detail
