#include "pipeline/rotation/signal_watch.hpp"

#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <mutex>

#include "state/failure.hpp"

namespace optstate::detail {
namespace {

struct WatchedSignal {
  std::atomic<std::uint64_t> count = 0;
  std::atomic<pid_t> process = 0;
  int watches = 0;
  struct sigaction earlier{};
};

std::mutex watched_signals_mutex;
std::array<WatchedSignal, NSIG> watched_signals;

void count_signal(int number, siginfo_t* details, void* context) {
  WatchedSignal& watched = watched_signals[number];
  const struct sigaction& earlier = watched.earlier;
  if (watched.process != ::getpid()) {
    ::sigaction(number, &earlier, nullptr);
    ::raise(number);
    return;
  }
  ++watched.count;
  // Python's handler of SIGINT would end the run before it has saved.
  if (number == SIGINT || earlier.sa_handler == SIG_DFL || earlier.sa_handler == SIG_IGN) return;
  (earlier.sa_flags & SA_SIGINFO) != 0 ? earlier.sa_sigaction(number, details, context)
                                       : earlier.sa_handler(number);
}

bool is_counted(int number) {
  struct sigaction now{};
  return ::sigaction(number, nullptr, &now) == 0 && now.sa_sigaction == count_signal;
}

}  // namespace

SignalWatch::SignalWatch(const std::vector<int>& signals) : signals_(signals) {
  for (const int number : signals) {
    const bool is_fault =
        number == SIGSEGV || number == SIGBUS || number == SIGILL || number == SIGFPE;
    if (is_fault || number == SIGKILL || number == SIGSTOP ||
        ::sigaction(number, nullptr, nullptr) != 0)
      fail(Code::usage, "on_signals has ", number,
           ", which is no signal that a run can go on after");
  }
  before_ = count();
  const std::scoped_lock lock(watched_signals_mutex);
  for (const int number : signals) {
    WatchedSignal& watched = watched_signals.at(number);
    ++watched.watches;
    watched.process = ::getpid();
    struct sigaction counting{};
    counting.sa_sigaction = count_signal;
    counting.sa_flags = SA_SIGINFO | SA_RESTART;
    if (!is_counted(number)) ::sigaction(number, &counting, &watched.earlier);
  }
}

SignalWatch::~SignalWatch() {
  const std::scoped_lock lock(watched_signals_mutex);
  for (const int number : signals_) {
    WatchedSignal& watched = watched_signals[number];
    if (--watched.watches == 0 && is_counted(number))
      ::sigaction(number, &watched.earlier, nullptr);
  }
}

std::uint64_t SignalWatch::count() const {
  std::uint64_t total = 0;
  for (const int number : signals_) total += watched_signals[number].count;
  return total - before_;
}

}  // namespace optstate::detail
