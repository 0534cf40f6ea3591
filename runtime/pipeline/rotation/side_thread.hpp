// A thread that talks to its like on the other ranks, outside the order of the trainer's calls.
#pragma once

#include <atomic>
#include <condition_variable>
#include <optional>
#include <thread>

#include "sharding/collective.hpp"

namespace optstate::detail {

class SideThread {
 public:
  /// Collective. `ranks` may be null.
  explicit SideThread(const Ranks* ranks);
  SideThread(const SideThread&) = delete;
  SideThread& operator=(const SideThread&) = delete;
  /// Stops the thread, and tells the other ranks.
  ~SideThread();

  /// `body` returns soon after is_stopping(), of which `changed` tells.
  void start(std::function<void()> body);
  bool is_stopping() const { return is_stopping_; }
  /// Its keys are this thread's own. Null for one rank.
  Connection* connection() const;

  /// For the thread: whether a rank has set the key. After a failure, it asks the store no more.
  bool hears(const std::string& key);
  /// For the thread: one collective call. Returns its failure, which has Code::cancelled if this
  /// or another rank is stopping.
  std::optional<Error> call(const char* verb, const std::function<void(Collective&)>& body);
  /// For other threads: wakes this one, and waits. It can be interrupted.
  void wait_until(std::unique_lock<std::mutex>& lock, const std::function<bool()>& is_done);

  /// For the state that the owner shares with the thread.
  std::mutex mutex;
  std::condition_variable changed;

 private:
  std::optional<Ranks> ranks_;
  std::atomic<bool> is_stopping_ = false;
  bool has_lost_store_ = false;
  std::thread thread_;
};

}  // namespace optstate::detail
