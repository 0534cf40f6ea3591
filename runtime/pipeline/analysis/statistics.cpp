#include "pipeline/analysis/statistics.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "pipeline/analysis/slices.hpp"

namespace optstate::detail {
namespace {

template <class T>
void add_one_by_one(std::span<const T> numbers, Statistics& found) {
  for (const double number : numbers) {
    if (!std::isfinite(number)) {
      ++found.non_finite;
      found.nans += std::isnan(number) ? 1 : 0;
      found.negative_infinities += number < 0 ? 1 : 0;
      continue;
    }
    found.min = std::min(found.min, number);
    found.max = std::max(found.max, number);
    found.squares += static_cast<long double>(number) * number;
  }
}

constexpr std::size_t kLanes = 16;

// A compiler vectorizes the lanes. Floats' squares neither overflow a double nor vanish in it, so
// the sum is finite unless an element is not. If one is not, this returns false and adds nothing.
bool add_in_lanes(std::span<const float> numbers, Statistics& found) {
  std::array<float, kLanes> low{};
  std::array<float, kLanes> high{};
  std::array<double, kLanes> squares{};
  low.fill(std::numeric_limits<float>::infinity());
  high.fill(-std::numeric_limits<float>::infinity());
  for (std::size_t at = 0; at < numbers.size(); at += kLanes) {
    for (std::size_t lane = 0; lane < kLanes; ++lane) {
      const float number = numbers[at + lane];
      low[lane] = low[lane] < number ? low[lane] : number;
      high[lane] = high[lane] > number ? high[lane] : number;
      squares[lane] += static_cast<double>(number) * number;
    }
  }
  const double sum = std::accumulate(squares.begin(), squares.end(), 0.0);
  if (!std::isfinite(sum)) return false;
  found.add({.min = std::ranges::min(low), .max = std::ranges::max(high), .squares = sum});
  return true;
}

#ifdef __x86_64__
[[gnu::target("avx2"), gnu::flatten]] bool add_in_avx2_lanes(std::span<const float> numbers,
                                                             Statistics& found) {
  return add_in_lanes(numbers, found);
}
#endif

bool add_if_finite(std::span<const float> numbers, Statistics& found) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return add_in_avx2_lanes(numbers, found);
#endif
  return add_in_lanes(numbers, found);
}

void add_floats(std::span<const float> numbers, Statistics& found) {
  const std::size_t in_lanes = numbers.size() / kLanes * kLanes;
  add_one_by_one(numbers.subspan(add_if_finite(numbers.first(in_lanes), found) ? in_lanes : 0),
                 found);
}

}  // namespace

void Statistics::add(const Statistics& other) {
  elements += other.elements;
  non_finite += other.non_finite;
  nans += other.nans;
  negative_infinities += other.negative_infinities;
  min = std::min(min, other.min);
  max = std::max(max, other.max);
  squares += other.squares;
}

Statistics statistics_of(const at::Tensor& tensor) {
  // A slice stays in the cache once it is cast, and ATen casts it on this thread.
  constexpr std::int64_t kSliceElements = 16384;
  Statistics found{.elements = tensor.numel()};
  if (tensor.scalar_type() == at::kFloat && tensor.is_non_overlapping_and_dense()) {
    add_floats(numbers_in<float>(tensor), found);
    return found;
  }
  const bool fits_float = tensor.is_floating_point() && tensor.element_size() <= 4;
  const auto add_slice = [&](const Box& box) {
    const at::Tensor slice = view_of(tensor, box);
    if (fits_float) return add_floats(numbers_in<float>(slice.to(at::kFloat).contiguous()), found);
    const at::Tensor wide = widened(slice);
    add_one_by_one(numbers_in<double>((wide.is_complex() ? wide.abs() : wide).contiguous()), found);
  };
  for_each_slice(Box::whole(tensor.sizes()), add_slice, kSliceElements);
  return found;
}

}  // namespace optstate::detail
