// Saving a run to a path, in the foreground or the background.
#pragma once

#include <filesystem>

#include "optstate/save_handle.hpp"
#include "pipeline/run.hpp"
#include "sharding/sharded_save.hpp"

namespace optstate::detail {

/// The checked state of a run that has begun. Implicit members that have none leave the run.
Document capture_all(Run& run, const SaveOptions& options);

SaveReport save_file(const std::filesystem::path& path, Run run, const SaveOptions& options,
                     const SaveHooks& hooks = {});

SaveHandle save_file_async(const std::filesystem::path& path, Run run, const SaveOptions& options,
                           const SaveHooks& hooks = {});

}  // namespace optstate::detail
