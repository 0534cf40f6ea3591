#include "pipeline/analysis/statistics.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "pipeline/analysis/numbers.hpp"
#include "state/pieces.hpp"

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

// Floats' squares neither overflow a double nor vanish in it, so
// the sum is finite unless an element is not. If one is not, this returns false and adds nothing.
bool add_in_lanes(std::span<const float> numbers, Statistics& found) {
  std::array<float, kLanes> low{};
  std::array<float, kLanes> high{};
  std::array<double, kLanes> squares{};
  low.fill(std::numeric_limits<float>::infinity());
  high.fill(-std::numeric_limits<float>::infinity());
  for (std::size_t at = 0; at < numbers.size(); at += kLanes) {
#pragma GCC unroll 2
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

void add_floats(std::span<const float> numbers, Statistics& found) {
  const auto in_lanes = numbers.first(numbers.size() / kLanes * kLanes);
  const bool are_added = vectorized([&] { return add_in_lanes(in_lanes, found); });
  add_one_by_one(numbers.subspan(are_added ? in_lanes.size() : 0), found);
}

// Calls `visit` on boxes that tile `box`.
template <class Visit>
void for_each_slice(Box box, const Visit& visit) {
  if (box.numel() <= kSliceElements) {
    if (box.numel() > 0) visit(box);
    return;
  }
  std::size_t dim = 0;
  while (box.sizes[dim] == 1) ++dim;
  const std::int64_t size = box.sizes[dim];
  box.sizes[dim] = size / 2;
  for_each_slice(box, visit);
  box.offsets[dim] += size / 2;
  box.sizes[dim] = size - (size / 2);
  for_each_slice(box, visit);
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
  Statistics found{.elements = tensor.numel()};
  if (tensor.scalar_type() == at::kFloat && tensor.is_non_overlapping_and_dense()) {
    add_floats(numbers_in<float>(tensor), found);
    return found;
  }
  for_each_slice(Box::whole(tensor.sizes()), [&](const Box& box) {
    const at::Tensor slice = view_of(tensor, box);
    if (fits_float(slice))
      return add_floats(numbers_in<float>(slice.to(at::kFloat).contiguous()), found);
    const at::Tensor wide =
        slice.is_complex() ? slice.to(at::kComplexDouble).abs() : slice.to(at::kDouble);
    add_one_by_one(numbers_in<double>(wide.contiguous()), found);
  });
  return found;
}

}  // namespace optstate::detail
