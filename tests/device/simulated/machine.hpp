// The simulated accelerator's counters, streams and memory. Thread-safe.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <string>

namespace simulated {

inline constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;
inline constexpr int kDevices = 2;
inline constexpr int kStreams = 4;
inline constexpr int kHost = kDevices;

/// Also raises "peak_" + `name`.
void add(const std::string& name, int device, std::int64_t amount = 1);
std::int64_t setting(const std::string& name);
void count_transfer(const char* direction, int device, std::int64_t bytes, bool is_from_pinned);

/// While it lives, this thread's transfers and waits stand for a kernel, and are not counted.
struct InsideKernel {
  InsideKernel();
  InsideKernel(const InsideKernel&) = delete;
  InsideKernel& operator=(const InsideKernel&) = delete;
  ~InsideKernel();
};

class Queue {
 public:
  Queue(int device, bool can_pause);

  void push(std::function<void()> work);
  /// The amount of work that was ever pushed.
  std::uint64_t end();
  /// Lets the work up to there run, and returns whether it has.
  bool poll(std::uint64_t position);
  void run_until(std::uint64_t position);

 private:
  int device_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> work_;
  std::uint64_t pushed_ = 0;
  std::uint64_t wanted_ = 0;
  std::uint64_t done_ = 0;
};

Queue& queue_of(c10::Stream stream);
/// Each counts a sync, and a busy thread, since CUDA's waits spin.
void spin_until(c10::Stream stream, std::uint64_t position);
void synchronize(c10::Stream stream);

/// Each is this thread's.
c10::DeviceIndex& current_device();
c10::Stream& current_stream(c10::DeviceIndex device);

c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* address);
void resize_storage(const c10::Storage& storage, std::size_t size);

/// A CPU tensor over the same bytes. It keeps a device's memory alive, as the order of a stream
/// does, and not the host's.
at::Tensor host_view(const at::Tensor& tensor);

}  // namespace simulated
