#include "device/streams.hpp"

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "state/per_process.hpp"
#include "state/tensor_info.hpp"

namespace optstate::detail {
namespace {

// PyTorch hands out a few streams in turn, also to NCCL, and caches memory for each apart.
struct OwnStreams {
  c10::Stream beside(c10::Stream stream) {
    const std::scoped_lock lock(mutex);
    const at::Device device = stream.device();
    try {
      if (!by_device.contains(device))
        by_device.emplace(
            device, c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device));
      return by_device.at(device);
    } catch (const c10::Error&) {
      return stream;  // The backend has only one.
    }
  }

  std::mutex mutex;
  std::unordered_map<at::Device, c10::Stream> by_device;
};

}  // namespace

void Streams::watch(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return;
  watched_bytes_ += tensor.numel() * tensor.itemsize();
  const at::Device device = tensor.device();
  if (std::ranges::count(streams_, device, &c10::Stream::device) == 0)
    streams_.push_back(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
}

std::vector<c10::Stream> Streams::branches() const {
  std::vector<c10::Stream> others;
  for (const c10::Stream& stream : streams_) {
    Fence queued(stream);
    queued.record();
    queued.hold_back(others.emplace_back(per_process<OwnStreams>().beside(stream)));
  }
  return others;
}

Fence::~Fence() {
  try {
    if (!event_) return;
    const c10::DeviceGuard guard(stream_.device());
    event_.reset();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the device's failure is reported elsewhere.
  }
}

void Fence::record() {
  const c10::DeviceGuard guard(stream_.device());
  if (!event_) event_.emplace(stream_.device_type());
  event_->record(stream_);
}

void Fence::wait() const {
  const c10::DeviceGuard guard(stream_.device());
  // CUDA's own wait spins. A short pause keeps the bus busy, and a long one spares the trainer.
  constexpr std::chrono::microseconds kShortest(20);
  constexpr std::chrono::microseconds kLongest(1000);
  const auto start = std::chrono::steady_clock::now();
  while (event_ && !event_->query()) {
    std::this_thread::sleep_for(std::clamp<std::chrono::nanoseconds>(
        (std::chrono::steady_clock::now() - start) / 8, kShortest, kLongest));
  }
}

void Fence::hold_back(c10::Stream other) const {
  const c10::DeviceGuard guard(stream_.device());
  if (event_) event_->block(other);
}

void wait_if_any_is_pinned(const std::function<void(const TensorVisitor&)>& walk) {
  const std::optional<c10::DeviceType> type = at::getAccelerator();
  if (!type) return;
  at::Context& context = at::globalContext();
  bool is_pinned = false;
  walk([&](const Trail&, const Value& value) {
    const auto* const tensor = value.get_if<at::Tensor>();
    is_pinned = is_pinned || (tensor != nullptr && tensor->is_cpu() && is_plain_dense(*tensor) &&
                              context.isPinnedPtr(tensor->storage().data(), type));
  });
  if (!is_pinned) return;
  const c10::impl::VirtualGuardImpl backend(*type);
  for (c10::DeviceIndex index = 0; index < backend.deviceCount(); ++index) {
    if (!context.getAcceleratorHooksInterface(type).hasPrimaryContext(index)) continue;
    Fence queued(backend.getStream({*type, index}));
    queued.record();
    queued.wait();
  }
}

}  // namespace optstate::detail
