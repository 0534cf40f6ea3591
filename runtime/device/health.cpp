#include "device/health.hpp"

#include <algorithm>
#include <array>
#include <cstring>

namespace optstate::detail {
namespace {

struct FloatBits {
  std::size_t size = 0;
  std::uint64_t exponent = 0;

  std::uint64_t sign() const { return std::uint64_t{1} << ((8 * size) - 1); }
  std::uint64_t in_each(std::uint64_t bits) const {
    for (std::size_t filled = size; filled < 8; filled *= 2) bits |= bits << (8 * filled);
    return bits;
  }
};

FloatBits float_bits_of(at::ScalarType dtype) {
  switch (c10::toRealValueType(dtype)) {
    case at::kHalf: return {2, 0x7C00};
    case at::kBFloat16: return {2, 0x7F80};
    case at::kFloat: return {4, 0x7F80'0000};
    case at::kDouble: return {8, 0x7FF0'0000'0000'0000};
    default: return {};
  }
}

// Adding one to an exponent of all ones carries into the sign. A compiler vectorizes the blocks.
bool is_all_finite(FloatBits format, std::span<const std::byte> bytes) {
  const std::uint64_t exponents = format.in_each(format.exponent);
  const std::uint64_t ones = format.in_each(format.sign() - format.exponent);
  std::array<std::uint64_t, 8> carries{};
  const auto add = [&](const std::byte* block) {
    for (std::size_t i = 0; i < carries.size(); ++i) {
      std::uint64_t word = 0;
      std::memcpy(&word, block + (i * sizeof word), sizeof word);
      carries[i] |= (word & exponents) + ones;
    }
  };
  for (; bytes.size() >= sizeof carries; bytes = bytes.subspan(sizeof carries)) add(bytes.data());
  std::array<std::byte, sizeof carries> rest{};
  std::ranges::copy(bytes, rest.begin());
  add(rest.data());
  const std::uint64_t signs = format.in_each(format.sign());
  return std::ranges::none_of(carries, [&](std::uint64_t carry) { return (carry & signs) != 0; });
}

#ifdef __x86_64__
// It takes less than half the time, which shows in a save to memory.
[[gnu::target("avx2"), gnu::flatten]] bool is_all_finite_avx2(FloatBits format,
                                                              std::span<const std::byte> bytes) {
  return is_all_finite(format, bytes);
}
#endif

bool is_finite_throughout(FloatBits format, std::span<const std::byte> bytes) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return is_all_finite_avx2(format, bytes);
#endif
  return is_all_finite(format, bytes);
}

NonFinite non_finite_in(FloatBits format, std::span<const std::byte> bytes, bool is_parameter) {
  NonFinite found = 0;
  if (is_finite_throughout(format, bytes)) return found;
  for (std::size_t at = 0; at < bytes.size() && (found & kNaN) == 0; at += format.size) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, &bytes[at], format.size);
    const std::uint64_t magnitude = bits & ~format.sign();
    if (magnitude > format.exponent) found |= kNaN;
    if (magnitude == format.exponent)
      found |= is_parameter && bits != magnitude ? kMask : kInfinity;
  }
  return found;
}

}  // namespace

HealthCheck::HealthCheck(const Image& image, const WatchedTensors& watched) {
  if (watched.empty()) return;
  ranges_.reserve(watched.size());
  for (const Extent& extent : image.extents) {
    image.prefetch_after(extent);
    const auto* const tensor = extent.source.get_if<at::Tensor>();
    if (tensor == nullptr || float_bits_of(tensor->scalar_type()).size == 0) continue;
    if (const auto found = watched.find(tensor->const_data_ptr()); found != watched.end())
      ranges_.push_back(
          {extent.offset, extent.offset + extent.size, tensor->scalar_type(), found->second});
  }
}

NonFinite HealthCheck::inspect(std::uint64_t offset, std::span<const std::byte> bytes) const {
  NonFinite found = 0;
  const std::uint64_t stop = offset + bytes.size();
  for (auto range = std::ranges::upper_bound(ranges_, offset, {}, &Range::end);
       range != ranges_.end() && range->begin < stop; ++range) {
    const std::uint64_t begin = std::max(range->begin, offset);
    found |= non_finite_in(float_bits_of(range->dtype),
                           bytes.subspan(begin - offset, std::min(range->end, stop) - begin),
                           range->is_parameter);
  }
  return found;
}

}  // namespace optstate::detail
