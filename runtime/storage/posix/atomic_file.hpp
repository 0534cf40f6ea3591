#pragma once

#include <filesystem>

#include "storage/posix/temporary_name.hpp"
#include "storage/volume.hpp"

namespace optstate::detail {

/// A temporary sibling of `path`, with room for an exact `size`. publish() syncs it, renames it
/// over `path` and syncs the directory; without that, it is removed. The old file is never touched,
/// since tensors may map it. The new one keeps its mode and group.
///
/// For a whole file, a symlink's target is what gets replaced, and what killed saves to it left
/// goes first. A part replaces the link itself, whose target other folders may share. A new part
/// takes the mode and group of an earlier one. Scratch is private, and is not synced.
std::unique_ptr<Output> atomic_file(const std::filesystem::path& path, std::uint64_t size,
                                    Sized sized, FileRole role);

}  // namespace optstate::detail
