#pragma once

#include <cstdint>
#include <vector>

namespace optstate::detail {

/// While one exists, those signals are counted and no longer end the process. A handler that was
/// there before still runs, except that of SIGINT. A forked child handles them as before.
class SignalWatch {
 public:
  /// Throws Error for a signal that cannot be handled.
  explicit SignalWatch(const std::vector<int>& signals);
  SignalWatch(const SignalWatch&) = delete;
  SignalWatch& operator=(const SignalWatch&) = delete;
  ~SignalWatch();

  /// How many have come since construction. Thread-safe.
  std::uint64_t count() const;

 private:
  std::vector<int> signals_;
  std::uint64_t before_ = 0;
};

}  // namespace optstate::detail
