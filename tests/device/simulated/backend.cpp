// The simulated accelerator's devices, streams and events, as libtorch asks for them.
#include <ATen/Context.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>

#include "control.hpp"
#include "machine.hpp"

namespace simulated {
namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

struct Event {
  Stream stream;
  std::uint64_t position;
  bool was_queried = false;
};

// As in CUDA, setting a device is a call on it, but a guard's way back is not. An event's functions
// switch to its device and then set the thread's own again.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return {kType, current_device()}; }
  void setDevice(Device device) const override {
    uncheckedSetDevice(device);
    add("calls", current_device());
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device() = device.index();
  }
  Device exchangeDevice(Device device) const override {
    const Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return current_stream(device.index()); }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getStreamFromGlobalPool(Device device, bool /*high_priority*/) const override {
    static std::atomic<int> next = 0;
    add("streams", getStream(device).device_index());
    return Stream(Stream::UNSAFE, getStream(device).device(), 1 + (next++ % (kStreams - 1)));
  }
  Stream getNewStream(Device device, int /*priority*/) const override {
    return getStreamFromGlobalPool(device, false);
  }
  Stream exchangeStream(Stream stream) const override {
    return std::exchange(current_stream(stream.device_index()), stream);
  }
  void synchronizeStream(const Stream& stream) const override { synchronize(stream); }
  void synchronizeDevice(DeviceIndex device) const override {
    for (int id = 0; id < kStreams; ++id)
      synchronize(Stream(Stream::UNSAFE, current_stream(device).device(), id));
  }

  void record(void** event, const Stream& stream, DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    setDevice(exchangeDevice(stream.device()));
    delete static_cast<Event*>(std::exchange(*event, new Event{stream, queue_of(stream).end()}));
  }
  void destroyEvent(void* event, DeviceIndex device) const noexcept override {
    setDevice(exchangeDevice({kType, device}));
    delete static_cast<Event*>(event);
  }
  void block(void* event, const Stream& stream) const override {
    setDevice(exchangeDevice(stream.device()));
    if (setting("skip_stream_waits") != 0) return;
    queue_of(stream).push(
        [at = *static_cast<Event*>(event)] { queue_of(at.stream).run_until(at.position); });
  }
  void synchronizeEvent(void* event) const override {
    const Event& at = *static_cast<Event*>(event);
    spin_until(at.stream, at.position);
  }
  bool queryEvent(void* event) const override {
    Event& at = *static_cast<Event*>(event);
    add("queries", at.stream.device_index());
    if (!std::exchange(at.was_queried, true)) add("syncs", at.stream.device_index());
    return setting("skip_event_waits") != 0 || queue_of(at.stream).poll(at.position);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex /*device*/) const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t size) const override {
    resize_storage(storage, size);
  }
};

}  // namespace
}  // namespace simulated

void simulated_enable() {
  using namespace simulated;
  if (at::isPrivateUse1HooksRegistered()) return;
  c10::register_privateuse1_backend("sim");
  static const auto* const guard = new Guard;
  static auto* const hooks = new Hooks;
  const c10::impl::DeviceGuardImplRegistrar registered(kType, guard);
  c10::SetAllocator(kType, device_allocator());
  at::RegisterPrivateUse1HooksInterface(hooks);
  at::globalContext().lazyInitDevice(kType);
}
