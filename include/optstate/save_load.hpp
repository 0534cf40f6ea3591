// Saving and loading one optimizer. Checkpoint does the same for a whole run.
#pragma once

#include <filesystem>

#include "optstate/combined.hpp"
#include "optstate/keyed.hpp"
#include "optstate/options.hpp"
#include "optstate/report.hpp"
#include "optstate/save_handle.hpp"

namespace optstate {

/// Durable and atomic: whatever happens, `path` holds the whole old file or the whole new one, and
/// the new one once this returns. Changes nothing in the optimizer. Throws Error.
/// A path that ends in `.pt`, `.pth` or `.safetensors` gets that format.
SaveReport save(const std::filesystem::path& path, const Keyed& optimizer,
                const SaveOptions& options = {});
SaveReport save(const std::filesystem::path& path, const Combined& optimizers,
                const SaveOptions& options = {});

/// As save(), but returns once the state has been copied, and writes in the background. With ranks,
/// it returns once all have copied theirs. Errors that need no writing, such as a parameter with no
/// name, are thrown here. Saves to one path land in the order of their calls, foreground ones
/// included. `options.progress` runs in the background.
SaveHandle save_async(const std::filesystem::path& path, const Keyed& optimizer,
                      const SaveOptions& options = {});
SaveHandle save_async(const std::filesystem::path& path, const Combined& optimizers,
                      const SaveOptions& options = {});

/// Takes any supported format. Applies the whole file, or throws an Error that lists every problem
/// and leaves the optimizer as it was, unless its code is Code::partly_loaded. Live state that the
/// file lacks is cleared. Tensors land on their parameter's device.
LoadReport load(const std::filesystem::path& path, Keyed& optimizer,
                const LoadOptions& options = {});
LoadReport load(const std::filesystem::path& path, Combined& optimizers,
                const LoadOptions& options = {});

}  // namespace optstate
