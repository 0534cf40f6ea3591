#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "storage/output.hpp"

namespace optstate::detail {

/// A temporary sibling of `path`, with room for `size` bytes. publish() syncs it, renames it over
/// `path` and syncs the directory; without that, it is removed. The old file is never touched,
/// since tensors may map it. A symlink's target is what gets replaced, and keeps its permissions.
/// Unless it `is_whole`, no message says that the checkpoint is in place.
std::unique_ptr<Output> atomic_file(const std::filesystem::path& path, std::uint64_t size,
                                    bool is_whole);

/// If `name` is that of such a temporary file, the name that it was meant to get.
std::optional<std::string> target_of_temporary(const std::string& name);

}  // namespace optstate::detail
