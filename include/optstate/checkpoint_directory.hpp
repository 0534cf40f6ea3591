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

namespace c10d {
class Backend;
}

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

  /// A folder on each rank's node, such as one on a tmpfs or an SSD. Saves go there, and only some
  /// are then copied to the directory's own path. See docs/tasks/tiers.md.
  std::filesystem::path local{};
  /// How many other nodes get a copy of each save, as far as there are any. One by default.
  std::optional<std::int64_t> replicas{};
  /// A step that is a multiple of this is copied, as is one that `keep_every` or `keep_best` may
  /// keep, and the last. Zero leaves only those.
  std::int64_t durable_every = 1;
  /// Carries files between nodes, so several nodes need it. Give a Gloo backend of the same ranks
  /// that nothing else uses. Borrowed for the directory's lifetime.
  c10d::Backend* backend = nullptr;

  /// When due() says yes: at multiples of a step, so long after the last save, and after one of
  /// these signals, which then no longer end the process. Zero turns either number off.
  std::int64_t every_steps = 0;
  double every_seconds = 0;
  std::vector<int> on_signals{};

  /// Compresses every save, as SaveOptions::compress does for one.
  bool compress = false;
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
/// (docs/internals/format.md), and its record of them. An old checkpoint is removed only once a
/// newer one is durable, and only if this run saved it and no writer has kept it for good. It is
/// move-only, and only wait() is thread-safe.
class CheckpointDirectory {
 public:
  /// Creates the directory, locks it until destruction, and removes killed saves' temporary files.
  /// Throws Error, with Code::busy if it has another writer.
  explicit CheckpointDirectory(const std::filesystem::path& path,
                               const DirectoryOptions& options = {});
  CheckpointDirectory(CheckpointDirectory&& other) noexcept;
  CheckpointDirectory& operator=(CheckpointDirectory&& other) noexcept;
  /// Does what close() does, and reports a failure as a SaveHandle does. While an exception
  /// unwinds the stack of one of several ranks, it waits for no durable copy.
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
  SaveReport save(std::int64_t step, const Checkpoint& checkpoint, const SaveOptions& options = {});
  void save_async(std::int64_t step, const Checkpoint& checkpoint, const SaveOptions& options = {});

  /// Deletes the checkpoint that resume() would load for this step, whatever keeps it. It first
  /// calls wait(), and is collective with ranks. Throws Error if there is no such step.
  void remove(std::int64_t step);

  /// Returns once the background save is durable, or throws its Error, once. With `local`, it also
  /// waits for the copies that are due, and throws for as long as they fail.
  void wait();
  /// Makes the newest step durable, waits, and gives up the directory even if that throws.
  void close();

  /// Whether to save at this step. All ranks ask at the same steps, and get the same answers. It
  /// waits for the others only while they agree on a signal or on the time.
  bool due(std::int64_t step);
  /// Whether due() has said yes because of a signal.
  bool preempted() const;

  /// Of this object's saves. A background save counts once a later call has waited for it. With
  /// `local`, a save ends on the nodes, and the copies from there do not count.
  SaveTotals totals() const;

  /// The steps that have a complete checkpoint that is not set aside, in rising order. Those that
  /// only the local tier has are left out.
  std::vector<std::int64_t> steps() const;
  /// The score of each step in steps() that has one.
  std::map<std::int64_t, double> scores() const;
  /// Where the step's checkpoint is, or would be saved.
  std::filesystem::path path_of(std::int64_t step) const;

 private:
  std::unique_ptr<detail::Rotation> rotation_;
};

}  // namespace optstate
