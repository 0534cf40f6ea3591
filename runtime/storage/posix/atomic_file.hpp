#pragma once

#include <filesystem>

#include "storage/output.hpp"
#include "storage/posix/temporary_name.hpp"

namespace optstate::detail {

/// A temporary sibling of `path`, with room for `size` bytes. publish() syncs it, renames it over
/// `path` and syncs the directory; without that, it is removed. The old file is never touched,
/// since tensors may map it. A symlink's target is what gets replaced, and keeps its mode and
/// group. If it `is_whole`, what killed saves to it left goes first. If not, it takes the mode and
/// group of an earlier part, and no message says that the checkpoint is in place.
std::unique_ptr<Output> atomic_file(const std::filesystem::path& path, std::uint64_t size,
                                    bool is_whole);

}  // namespace optstate::detail
