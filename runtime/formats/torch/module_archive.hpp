// Writes one module's tensors as the archive that libtorch's torch::load reads.
#pragma once

#include <span>

#include "state/document.hpp"
#include "storage/location.hpp"
#include "storage/workers.hpp"

namespace optstate::detail {

/// torch::load asks for each submodule, even for a ReLU. So the names of those that have no tensor
/// are kept beside the tensors, where Python keeps `_metadata`.
void record_bare_submodules(Map& tensors, std::span<const std::string> submodules);

/// Throws Error unless the document is one module.
void write_module_archive(const Location& target, const Document& document,
                          const WorkOptions& work);

}  // namespace optstate::detail
