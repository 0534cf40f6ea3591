// The accelerators' queues that a transfer uses, and waiting for them.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <optional>
#include <vector>

#include "state/walk.hpp"

namespace optstate::detail {

/// Copies go on the streams that were current on the thread that called watch(), so they follow
/// the work that the caller has queued. After the last watch(), any thread may use the rest.
class Streams {
 public:
  /// Notes a tensor that will be copied. One on the CPU needs no stream.
  void watch(const at::Tensor& tensor);

  const std::vector<c10::Stream>& all() const { return streams_; }
  std::size_t watched_bytes() const { return watched_bytes_; }

  /// For each of these, a stream that waits for what it holds now, and then runs beside it. It
  /// is always the same one for a device.
  std::vector<c10::Stream> branches() const;

 private:
  std::vector<c10::Stream> streams_;
  std::size_t watched_bytes_ = 0;
};

/// An event that leaves other devices alone. CUDA's own switches back to the thread's current
/// device, which on a new thread creates a context on GPU 0.
class Fence {
 public:
  explicit Fence(c10::Stream stream) : stream_(stream) {}
  Fence(const Fence&) = delete;
  Fence& operator=(const Fence&) = delete;
  ~Fence();

  /// Stands for all that the stream holds now.
  void record();
  /// Sleeps.
  void wait() const;
  void hold_back(c10::Stream other) const;

 private:
  c10::Stream stream_;
  std::optional<c10::Event> event_;
};

/// A copy that this thread has queued may still be using a pinned CPU tensor. So if `walk` shows
/// its argument one, this waits for the current stream of each device that the process uses.
void wait_if_any_is_pinned(const std::function<void(const TensorVisitor&)>& walk);

}  // namespace optstate::detail
