// Saving a run to a path, in the foreground or the background.
#pragma once

#include <filesystem>
#include <functional>

#include "optstate/save_handle.hpp"
#include "pipeline/run.hpp"

namespace optstate::detail {

/// Runs once the checkpoint is durable; with ranks, on rank 0 alone. Its failure is the save's.
using Committed = std::function<void()>;

/// The checked state of a run that has begun. Implicit members that have none leave the run.
Document capture_all(Run& run, const SaveOptions& options);

void save_file(const std::filesystem::path& path, Run run, const SaveOptions& options,
               const Committed& committed = {});

SaveHandle save_file_async(const std::filesystem::path& path, Run run, const SaveOptions& options,
                           const Committed& committed = {});

}  // namespace optstate::detail
