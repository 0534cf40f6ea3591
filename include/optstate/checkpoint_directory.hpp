// A run's checkpoints, by step.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "optstate/error.hpp"
#include "optstate/options.hpp"
#include "optstate/report.hpp"

namespace optstate {

class Checkpoint;

namespace detail {
class Rotation;
}

struct DirectoryOptions {
  /// How many of the newest checkpoints stay. At least 1.
  std::int64_t keep_last = 3;
  /// A step that is a multiple of this is kept for good. Zero turns that off.
  std::int64_t keep_every = 0;
  /// Only resumes, takes no lock and removes nothing, so it can run beside a writer.
  bool read_only = false;
  /// Makes checkpoints sharded, and the constructor, saves and resume() collective. Borrowed for
  /// the directory's lifetime. A call's own `ranks` may only be a copy of these, with other
  /// declarations.
  const Ranks* ranks = nullptr;
  /// How many checkpoints with the lowest SaveOptions::score are kept as well. Of two equal scores,
  /// the earlier step wins.
  std::int64_t keep_best = 0;
  /// Makes the path a name in this storage, for all calls. Borrowed; see Storage.
  Storage* storage = nullptr;
};

struct Resumed {
  struct Skipped {
    std::int64_t step;
    Error error;
  };
  /// Empty if there was no checkpoint.
  std::optional<std::int64_t> step{};
  LoadReport report{};
  /// Newer checkpoints that are unhealthy, damaged or have no manifest, newest first.
  std::vector<Skipped> skipped{};

  /// Whether a checkpoint was loaded.
  explicit operator bool() const { return step.has_value(); }
};

/// Manages the files in a directory that have names such as `step-NUMBER.optstate`
/// (docs/format.md), and its record of them. An old checkpoint is removed only once a newer one is
/// durable, and only if this run saved it and no writer has kept it for good. It is move-only, and
/// only wait() is thread-safe.
class CheckpointDirectory {
 public:
  /// Creates the directory, locks it until destruction, and removes killed saves' temporary files.
  /// Throws Error, with Code::busy if it has another writer.
  explicit CheckpointDirectory(const std::filesystem::path& path,
                               const DirectoryOptions& options = {});
  CheckpointDirectory(CheckpointDirectory&& other) noexcept;
  CheckpointDirectory& operator=(CheckpointDirectory&& other) noexcept;
  /// Waits for a background save, as a SaveHandle does.
  ~CheckpointDirectory();

  /// Loads the newest checkpoint that is neither damaged nor unhealthy. Throws Error for any other
  /// failure, such as a mismatch with the model, and if it finds signs of a run but nothing to
  /// load.
  ///
  /// With `options.step`, it loads that step or throws. The next save then sets all later
  /// checkpoints aside: they are never removed or overwritten, and only a resume that names their
  /// step loads them.
  Resumed resume(Checkpoint& checkpoint, const LoadOptions& options = {});

  /// These first wait for the previous background save. If that failed, they write this checkpoint
  /// and then throw that failure. The newest step may be saved again. A step below the newest
  /// undamaged one is refused, since the next resume() would pass it over.
  void save(std::int64_t step, const Checkpoint& checkpoint, const SaveOptions& options = {});
  void save_async(std::int64_t step, const Checkpoint& checkpoint, const SaveOptions& options = {});

  /// Deletes the checkpoint that resume() would load for this step, whatever keeps it. It first
  /// calls wait(), and is collective with ranks. Throws Error if there is no such step.
  void remove(std::int64_t step);

  /// Returns once the background save is durable, or throws its Error, once.
  void wait();

  /// The steps that have a complete checkpoint that is not set aside, in rising order.
  std::vector<std::int64_t> steps() const;
  /// The score of each step in steps() that has one.
  std::map<std::int64_t, double> scores() const;
  /// Where the step's checkpoint is, or would be saved.
  std::filesystem::path path_of(std::int64_t step) const;

 private:
  std::unique_ptr<detail::Rotation> rotation_;
};

}  // namespace optstate
