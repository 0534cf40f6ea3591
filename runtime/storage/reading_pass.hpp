// Many reads share one Source::require_unchanged(), which costs some stores several requests.
#pragma once

#include <functional>
#include <mutex>
#include <set>

#include "optstate/storage.hpp"

namespace optstate::detail {

class ReadingPass {
 public:
  /// Runs `body`, and then checks each source that it read. A replaced one explains any failure.
  static void run(const std::function<void(ReadingPass&)>& body);
  /// Reads as a part of this thread's pass, or else as a pass of its own.
  static void read(const std::shared_ptr<Source>& source, std::uint64_t offset,
                   std::span<std::byte> out);
  /// For another thread, which must be done before the pass is.
  void join(const std::function<void()>& body);

 private:
  void check() const;

  std::mutex mutex_;
  std::set<std::shared_ptr<Source>> sources_;
};

}  // namespace optstate::detail
