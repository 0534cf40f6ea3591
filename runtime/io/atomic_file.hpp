#pragma once

#include <filesystem>
#include <functional>

#include "io/file.hpp"

namespace optstate::detail {

/// Fills a temporary sibling of `path`, syncs it, renames it over `path` and syncs the directory.
/// The old file is never touched, since tensors may map it. A symlink's target is what gets
/// replaced, and it keeps its permissions. On failure the temporary file is removed.
void replace_file(const std::filesystem::path& path, const std::function<void(File&)>& fill);

}  // namespace optstate::detail
