// Saving participants to a path, in the foreground or the background.
#pragma once

#include <filesystem>
#include <vector>

#include "load/load.hpp"
#include "optstate/save_handle.hpp"

namespace optstate::detail {

void save_file(const std::filesystem::path& path, const std::vector<Member>& members,
               const SaveOptions& options);

SaveHandle save_file_async(const std::filesystem::path& path, const std::vector<Member>& members,
                           const SaveOptions& options);

}  // namespace optstate::detail
