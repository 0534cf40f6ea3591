#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>

#include "storage/chunk_codec.hpp"
#include "storage/output.hpp"

namespace optstate::detail {

/// Writes compressed chunks end to end, in their order, though workers finish them in any. A worker
/// leaves an early chunk here and goes on, so none waits for another's device or request.
class PackedStream {
 public:
  PackedStream(Output& file, Cache cache, std::uint64_t start)
      : file_(file), cache_(cache), end_(start) {}

  /// For chunk number `chunk`. Each thread's numbers must rise. Waits while too many are early.
  std::unique_ptr<Packer> take(std::size_t chunk);
  /// Writes whatever has now got its place.
  void put(std::size_t chunk, std::unique_ptr<Packer> packed);

 private:
  Output& file_;
  Cache cache_;
  std::mutex mutex_;
  std::condition_variable moved_;
  std::size_t next_ = 0;
  std::uint64_t end_;
  std::map<std::size_t, std::unique_ptr<Packer>> early_;
  std::deque<std::pair<std::uint64_t, std::unique_ptr<Packer>>> placed_;
  std::vector<std::unique_ptr<Packer>> spare_;
};

}  // namespace optstate::detail
