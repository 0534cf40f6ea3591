#include "machine.hpp"

#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>
#include <cstring>
#include <map>
#include <thread>

#include "control.hpp"

namespace simulated {
namespace {

// No program can use an address with this bit.
constexpr std::uintptr_t kOnDevice = std::uintptr_t{1} << 54U;
constexpr int kGarbage = 0xAB;

thread_local int kernel_depth = 0;
std::atomic<int> resets = 0;

struct Books {
  std::mutex mutex;
  std::map<std::string, std::array<std::int64_t, kDevices + 1>> counts;
  std::map<std::string, std::int64_t> settings;
  std::chrono::steady_clock::time_point last_setting;
  std::map<const void*, std::size_t, std::greater<>> pinned;
  std::multimap<std::size_t, void*> spare_pinned;
};

Books& books() {
  static auto* const instance = new Books;
  return *instance;
}

bool is_paused() {
  const std::scoped_lock lock(books().mutex);
  return std::chrono::steady_clock::now() <
         books().last_setting + std::chrono::milliseconds(books().settings["pause"]);
}

struct Allocation {
  std::shared_ptr<void> bytes;
  std::int64_t size;
  int device;
};

struct PlainAllocator : c10::Allocator {
  void copy_data(void* /*to*/, const void* /*from*/, std::size_t /*size*/) const override {
    TORCH_CHECK(false, "the simulated device has no lazy clones");
  }
};

struct DeviceAllocator final : PlainAllocator {
  c10::DataPtr allocate(std::size_t size) override {
    const c10::DeviceIndex device = current_device();
    const auto amount = static_cast<std::int64_t>(size);
    const std::int64_t capacity = setting("capacity");
    TORCH_CHECK_WITH(OutOfMemoryError,
                     capacity == 0 || simulated_count("memory", device) + amount <= capacity,
                     "sim out of memory. Tried to allocate ", size, " bytes");
    add("calls", device);
    add("allocations", device);
    add("memory", device, amount);
    void* const bytes = std::memset(c10::alloc_cpu(size + 1), kGarbage, size);
    const auto release = [](void* context) {
      const std::unique_ptr<Allocation> owned(static_cast<Allocation*>(context));
      add("memory", owned->device, -owned->size);
    };
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return {reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(bytes) | kOnDevice),
            new Allocation{{bytes, c10::free_cpu}, amount, device},
            release,
            {kType, device}};
  }
};

// Like CUDA's, it rounds up to a power of two, keeps what is freed, and needs a current device.
struct PinnedAllocator final : PlainAllocator {
  c10::DataPtr allocate(std::size_t wanted) override {
    const std::size_t size = std::bit_ceil(std::max<std::size_t>(wanted, 4096));
    add("calls", current_device());
    add("pinned", kHost, static_cast<std::int64_t>(size));
    const std::scoped_lock lock(books().mutex);
    auto spare = books().spare_pinned.extract(size);
    void* const bytes = spare ? spare.mapped() : std::aligned_alloc(4096, size);
    books().pinned[bytes] = size;
    return {bytes, bytes, release, at::kCPU};
  }

  static void release(void* bytes) {
    std::unique_lock lock(books().mutex);
    const std::size_t size = books().pinned.extract(bytes).mapped();
    books().spare_pinned.emplace(size, std::memset(bytes, kGarbage, size));
    lock.unlock();
    add("pinned", kHost, -static_cast<std::int64_t>(size));
  }
};

}  // namespace

void add(const std::string& name, int device, std::int64_t amount) {
  const std::scoped_lock lock(books().mutex);
  const std::int64_t now = books().counts[name].at(device) += amount;
  std::int64_t& peak = books().counts["peak_" + name].at(device);
  peak = std::max(peak, now);
}

std::int64_t setting(const std::string& name) {
  const std::scoped_lock lock(books().mutex);
  return books().settings[name];
}

void count_transfer(const char* direction, int device, std::int64_t bytes, bool is_from_pinned) {
  if (kernel_depth > 0) return;
  thread_local int counted_in = -1;
  if (std::exchange(counted_in, resets.load()) != resets) add("threads", kHost);
  add("transfers", device);
  add(direction, device, bytes);
  add("unpinned", device, is_from_pinned ? 0 : 1);
}

InsideKernel::InsideKernel() { ++kernel_depth; }
InsideKernel::~InsideKernel() { --kernel_depth; }

Queue::Queue(int device, bool can_pause) : device_(device) {
  std::thread([this, can_pause] {
    const c10::InferenceMode like_a_kernel;
    for (std::unique_lock lock(mutex_);; changed_.notify_all()) {
      changed_.wait(lock, [&] { return done_ < wanted_; });
      std::function<void()> work = std::move(work_.front());
      work_.pop_front();
      lock.unlock();
      while (can_pause && is_paused()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      std::exchange(work, nullptr)();
      add("pending", device_, -1);
      lock.lock();
      ++done_;
    }
  }).detach();
}

void Queue::push(std::function<void()> work) {
  add("calls", device_);
  add("pending", device_);
  const std::scoped_lock lock(mutex_);
  work_.push_back(std::move(work));
  ++pushed_;
}

std::uint64_t Queue::end() {
  const std::scoped_lock lock(mutex_);
  return pushed_;
}

bool Queue::poll(std::uint64_t position) {
  const std::scoped_lock lock(mutex_);
  wanted_ = std::max(wanted_, position);
  changed_.notify_all();
  return done_ >= position;
}

void Queue::run_until(std::uint64_t position) {
  poll(position);
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return done_ >= position; });
}

Queue& queue_of(c10::Stream stream) {
  static auto* const all = [] {
    auto* const queues = new std::deque<Queue>;
    for (int i = 0; i < kDevices * kStreams; ++i)
      queues->emplace_back(i / kStreams, i % kStreams != 0);
    return queues;
  }();
  return all->at((stream.device_index() * kStreams) + stream.id());
}

void spin_until(c10::Stream stream, std::uint64_t position) {
  const int counted = kernel_depth == 0 ? 1 : 0;
  add("syncs", stream.device_index(), counted);
  add("busy", kHost, counted);
  queue_of(stream).run_until(position);
  add("busy", kHost, -counted);
}

void synchronize(c10::Stream stream) {
  add("calls", stream.device_index());
  spin_until(stream, queue_of(stream).end());
}

c10::DeviceIndex& current_device() {
  thread_local c10::DeviceIndex device = 0;
  return device;
}

c10::Stream& current_stream(c10::DeviceIndex device) {
  thread_local std::array streams{c10::Stream(c10::Stream::DEFAULT, {kType, 0}),
                                  c10::Stream(c10::Stream::DEFAULT, {kType, 1})};
  return streams.at(device < 0 ? current_device() : device);
}

c10::Allocator* device_allocator() {
  static DeviceAllocator allocator;
  return &allocator;
}

c10::Allocator* pinned_allocator() {
  static PinnedAllocator allocator;
  return &allocator;
}

bool is_pinned(const void* address) {
  const std::scoped_lock lock(books().mutex);
  const auto block = books().pinned.lower_bound(address);
  return block != books().pinned.end() &&
         address < static_cast<const char*>(block->first) + block->second;
}

at::Tensor host_view(const at::Tensor& tensor) {
  const auto* const allocation =
      tensor.is_cpu() ? nullptr
                      : static_cast<Allocation*>(tensor.storage().data_ptr().get_context());
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr()) & ~kOnDevice;
  void* const data = reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
  const at::Tensor view = at::from_blob(
      data, tensor.sizes(), tensor.strides(),
      [kept = allocation != nullptr ? allocation->bytes : nullptr](void*) {}, tensor.scalar_type());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

}  // namespace simulated

std::int64_t simulated_count(const char* name, int device) {
  const std::scoped_lock lock(simulated::books().mutex);
  const auto& counts = simulated::books().counts[name];
  return device < 0 ? counts[0] + counts[1] + counts[2] : counts.at(device);
}

void simulated_reset() {
  ++simulated::resets;
  const std::scoped_lock lock(simulated::books().mutex);
  auto& counts = simulated::books().counts;
  std::erase_if(counts, [](const auto& entry) {
    return entry.first != "memory" && entry.first != "pinned" && entry.first != "pending";
  });
  for (const std::string name : {"memory", "pinned"}) counts["peak_" + name] = counts[name];
}

void simulated_set(const char* name, std::int64_t value) {
  const std::scoped_lock lock(simulated::books().mutex);
  simulated::books().settings[name] = value;
  simulated::books().last_setting = std::chrono::steady_clock::now();
}
