// Tells tensors' bits apart on their device, so that they need not cross the bus.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <span>
#include <vector>

namespace optstate::detail {

/// A line's sum is that of its signed 32-bit words, each times its key, which PyTorch's operators
/// can take anywhere. Two different lines have the same sum about once in 2^31.
inline constexpr std::int64_t kLineWords = 4096;
const std::array<std::uint32_t, kLineWords>& line_keys();

/// The sum of each line of some tensors. Each function queues its kernels on the current stream.
class DeviceSums {
 public:
  /// Of those among `tensors` that are on `device`, which must be dense. One that is not a whole
  /// number of aligned words has smaller ones. It does not wait. Throws c10::OutOfMemoryError.
  DeviceSums(std::span<const at::Tensor> tensors, at::Device device);

  /// Sets the items of `by_position` that are this device's.
  void read(std::vector<std::vector<std::uint64_t>>& by_position) const;
  /// The positions of tensors whose sums are now different. It allocates nothing on the device.
  std::vector<std::size_t> changed() const;

 private:
  /// Whole lines, or one short line.
  struct Part {
    std::size_t position;
    std::int64_t first_line;
    at::Tensor words;
  };
  void sum_into(const at::Tensor& sums) const;
  template <class Visit>
  void for_each_line(const Visit& visit) const;

  std::vector<std::vector<Part>> batches_;  // Parts of one shape, which share their kernels.
  at::Tensor pinned_keys_;
  at::Tensor keys_;
  at::Tensor gathered_;
  at::Tensor products_;
  at::Tensor sums_;  // At first, and later.
  at::Tensor differs_;
};

}  // namespace optstate::detail
