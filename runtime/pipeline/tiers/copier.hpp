// The steps that wait for their durable copy, and the thread that makes it.
#pragma once

#include "pipeline/rotation/keeper.hpp"
#include "pipeline/rotation/side_thread.hpp"
#include "pipeline/tiers/local_folder.hpp"

namespace optstate::detail {

/// Only wait() ever waits for the store. All ranks add the same steps in the same order, and their
/// threads agree on the rest. Thread-safe.
class Copier {
 public:
  /// A full queue drops the oldest step of the lowest need.
  enum class Need : std::uint8_t { at_the_end, usual, kept };

  /// Collective. It borrows both.
  Copier(LocalFolder& folder, Keeper& keeper, const Ranks* ranks);

  /// A step that is needed `at_the_end` stays so until the next is added, or the next healthy one.
  void add(Pin step, Need need, bool is_healthy);
  /// Forgets the steps that were needed at the end and for which `is_meant` holds.
  void forget(const std::function<bool(const LocalStep&)>& is_meant);
  /// Drops a waiting step other than the newest, if there is one.
  bool drop_one();
  void set_damaged(std::set<std::int64_t> steps);
  /// For rank 0: has the record name this branch soon.
  void confirm_later(std::string branch);

  /// Queues the steps that were needed at the end, on all ranks, even if only this one asks.
  void end();
  /// Returns once no step waits. Throws if an attempt that starts after this call fails.
  void wait();
  /// What the user has yet to hear. Each is returned once.
  std::vector<std::string> take_warnings();

 private:
  struct Waiting {
    Pin step;
    Need need;
  };
  using Clock = std::chrono::steady_clock;

  void run();
  void idle(std::unique_lock<std::mutex>& lock);
  void attempt(std::unique_lock<std::mutex>& lock);
  void note_failure(const Error& error, const Pin& chosen);
  void queue_last_ones();
  bool drop_least_needed();

  LocalFolder& folder_;
  Keeper& keeper_;
  std::vector<Waiting> queue_;
  std::vector<Pin> last_ones_;  // Needed at the end.
  bool is_first_healthy_ = false;
  Pin in_flight_;
  std::set<std::int64_t> damaged_;
  std::string unconfirmed_;
  std::int64_t attempts_ = 0;
  std::int64_t last_failed_ = 0;
  int failures_in_a_row_ = 0;
  Clock::time_point retry_at_;
  bool is_awaited_ = false;
  bool is_behind_ = false;
  std::optional<Error> failure_;  // Of the first step in the queue.
  std::optional<Error> loss_;     // Of a step that can never be copied.
  std::vector<std::string> warnings_;
  SideThread side_;  // Last, so that its thread ends first.
};

}  // namespace optstate::detail
