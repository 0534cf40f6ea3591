// How a long call learns that its caller wants it to stop. All of this is per thread.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>

#include "optstate/options.hpp"

namespace optstate::detail {

/// Carries an exception of the caller's, such as a signal handler's, out of the library. It is no
/// std::exception, so nothing on the way turns it into an Error.
struct Interrupted {
  std::exception_ptr cause;
};

enum class Activity : std::uint8_t { working, waiting };

/// Throws Interrupted, or an Error with Code::cancelled, if the call should stop.
using StopCheck = std::function<void(Activity)>;

/// Runs `body`, whose polls ask `check` after those of any calls around it. An interruption that
/// was put off is thrown at the end, in place of any other outcome.
void interruptibly(const StopCheck& check, const std::function<void()>& body);

/// Cheap. Work calls it after each chunk, and a wait at least ten times a second.
void poll_interruption(Activity activity);
/// Asks the checks however recently they were asked.
void poll_interruption_now();
/// As `changed.wait()`, but it polls meanwhile. A poll runs, and may throw, without the lock.
void wait_interruptibly(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                        const std::function<bool()>& is_done);

/// For a handler of Interrupted that must go on: the next poll, or the call's end, throws it.
void put_off_interruption();

/// While one exists, polls do nothing.
class Uninterruptible {
 public:
  Uninterruptible();
  Uninterruptible(const Uninterruptible&) = delete;
  Uninterruptible& operator=(const Uninterruptible&) = delete;
  ~Uninterruptible();
};

/// While one exists, live state is part old and part new, so a signal's handler must not save it.
class ChangingState {
 public:
  ChangingState();
  ChangingState(const ChangingState&) = delete;
  ChangingState& operator=(const ChangingState&) = delete;
  ~ChangingState();

  static bool is_under_way();
};

/// Lets a progress callback cancel a wait too, by repeating its last report.
class ProgressWatch {
 public:
  explicit ProgressWatch(Progress progress);
  ProgressWatch(const ProgressWatch&) = delete;
  ProgressWatch& operator=(const ProgressWatch&) = delete;

  /// Each borrows this object. The first is empty if there is no callback.
  Progress progress();
  StopCheck check();

 private:
  Progress progress_;
  std::uint64_t done_ = 0;
  std::uint64_t total_ = 1;
};

}  // namespace optstate::detail
