// When a save is due. CheckpointDirectory::due() states the contract.
#pragma once

#include "optstate/checkpoint_directory.hpp"
#include "pipeline/rotation/side_thread.hpp"
#include "pipeline/rotation/signal_watch.hpp"

namespace optstate::detail {

/// A signal reaches one rank, and only rank 0's clock counts. That rank calls a round, in which a
/// thread of each rank says how far its trainer has come, and holds it there. The save is due at
/// the first step past them all.
class Cadence {
 public:
  /// Collective.
  explicit Cadence(const DirectoryOptions& options);

  bool due(std::int64_t step);
  bool is_preempted() const { return is_preempted_; }
  /// The clock stands still until the result is dropped, and then starts from zero.
  std::shared_ptr<void> pause();

 private:
  using Clock = std::chrono::steady_clock;

  bool has_reason() const;
  void watch();

  std::int64_t every_steps_;
  std::chrono::duration<double> every_seconds_;  // Zero on other ranks than 0.
  SignalWatch signals_;
  std::uint64_t signals_seen_ = 0;
  std::optional<Clock::time_point> since_ = Clock::now();
  Answered reached_;
  bool was_due_ = false;
  std::atomic<bool> is_preempted_ = false;
  std::vector<Answered> decided_;  // Each is due at the first step past it.
  bool is_deciding_ = false;
  std::optional<Error> failure_;  // It has ended the thread.
  SideThread side_;               // Last, so that its thread ends first.
};

}  // namespace optstate::detail
