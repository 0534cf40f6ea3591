#include "state/interruption.hpp"

#include <c10/util/ScopeExit.h>

#include <chrono>
#include <utility>
#include <vector>

#include "state/failure.hpp"

namespace optstate::detail {
namespace {

using PollClock = std::chrono::steady_clock;
// A check may have to wait for Python's lock, which must not slow the work.
constexpr std::chrono::milliseconds kBetweenChecks(50);

struct Calls {
  std::vector<const StopCheck*> checks;
  PollClock::time_point last_check;
  std::exception_ptr put_off;
  int masks = 0;
  int changes = 0;
};

thread_local Calls this_thread_calls;

void throw_what_was_put_off() {
  Calls& calls = this_thread_calls;
  if (calls.put_off && calls.masks == 0) std::rethrow_exception(std::exchange(calls.put_off, {}));
}

}  // namespace

void interruptibly(const StopCheck& check, const std::function<void()>& body) {
  Calls& calls = this_thread_calls;
  if (calls.checks.empty()) calls.last_check = PollClock::now();
  calls.checks.push_back(&check);
  const auto leave = c10::make_scope_exit([&] { calls.checks.pop_back(); });
  try {
    body();
  } catch (...) {
    throw_what_was_put_off();
    throw;
  }
  throw_what_was_put_off();
}

void poll_interruption(Activity activity) {
  Calls& calls = this_thread_calls;
  if (calls.checks.empty() || calls.masks > 0) return;
  throw_what_was_put_off();
  if (PollClock::now() - calls.last_check < kBetweenChecks) return;
  // A check may run a signal's handler, whose own calls must not be stopped on this one's behalf.
  const std::vector<const StopCheck*> checks = std::exchange(calls.checks, {});
  const auto restore = c10::make_scope_exit([&] {
    calls.checks = checks;
    calls.last_check = PollClock::now();
  });
  for (const StopCheck* check : checks) (*check)(activity);
}

void poll_interruption_now() {
  this_thread_calls.last_check = {};
  poll_interruption(Activity::working);
}

void wait_interruptibly(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                        const std::function<bool()>& is_done) {
  while (!changed.wait_for(lock, std::chrono::milliseconds(50), is_done)) {
    lock.unlock();
    poll_interruption(Activity::waiting);
    lock.lock();
  }
}

void put_off_interruption() {
  if (!this_thread_calls.put_off) this_thread_calls.put_off = std::current_exception();
}

Uninterruptible::Uninterruptible() { ++this_thread_calls.masks; }
Uninterruptible::~Uninterruptible() { --this_thread_calls.masks; }

ChangingState::ChangingState() { ++this_thread_calls.changes; }
ChangingState::~ChangingState() { --this_thread_calls.changes; }
bool ChangingState::is_under_way() { return this_thread_calls.changes > 0; }

ProgressWatch::ProgressWatch(Progress progress) : progress_(std::move(progress)) {}

Progress ProgressWatch::progress() {
  if (!progress_) return {};
  return [this](std::uint64_t done, std::uint64_t total) {
    return progress_(done_ = done, total_ = total);
  };
}

StopCheck ProgressWatch::check() {
  return [this](Activity activity) {
    if (activity == Activity::waiting && progress_ && !progress_(done_, total_))
      fail(Code::cancelled, "it was cancelled");
  };
}

}  // namespace optstate::detail
