#include "pipeline/analysis/difference.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <complex>
#include <cstring>
#include <mutex>
#include <numeric>

#include "device/checked_reads.hpp"
#include "device/image.hpp"
#include "pipeline/analysis/numbers.hpp"

namespace optstate::detail {
namespace {

template <class T, class Wide = T>
void compare_one_by_one(std::span<const T> xs, std::span<const T> ys, TensorDifference& found) {
  for (std::size_t i = 0; i < xs.size(); ++i) {
    // NOLINTNEXTLINE(misc-redundant-expression): it finds NaN, also in a complex number.
    if (xs[i] == ys[i] || (xs[i] != xs[i] && ys[i] != ys[i])) continue;
    ++found.differing;
    if (std::isfinite(std::abs(Wide(xs[i]))) && std::isfinite(std::abs(Wide(ys[i])))) {
      found.largest =
          std::max(found.largest, static_cast<double>(std::abs(Wide(xs[i]) - Wide(ys[i]))));
    } else {
      ++found.non_finite;
    }
  }
}

// If an element is not finite, this returns false and adds nothing.
bool compare_in_lanes(std::span<const float> xs, std::span<const float> ys,
                      TensorDifference& found) {
  std::array<std::int32_t, kLanes> differing{};
  std::array<double, kLanes> largest{};
  std::array<double, kLanes> sums{};
  for (std::size_t at = 0; at < xs.size(); at += kLanes) {
#pragma GCC unroll 2
    for (std::size_t lane = 0; lane < kLanes; ++lane) {
      const double distance = std::abs(static_cast<double>(xs[at + lane]) - ys[at + lane]);
      differing[lane] += xs[at + lane] != ys[at + lane] ? 1 : 0;
      largest[lane] = largest[lane] > distance ? largest[lane] : distance;
      sums[lane] += distance;
    }
  }
  if (!std::isfinite(std::accumulate(sums.begin(), sums.end(), 0.0))) return false;
  found.differing += std::accumulate(differing.begin(), differing.end(), 0);
  found.largest = std::max(found.largest, std::ranges::max(largest));
  return true;
}

void compare_floats(std::span<const float> xs, std::span<const float> ys, TensorDifference& found) {
  const std::size_t in_lanes = xs.size() / kLanes * kLanes;
  const bool are_added =
      vectorized([&] { return compare_in_lanes(xs.first(in_lanes), ys.first(in_lanes), found); });
  const std::size_t rest = are_added ? in_lanes : 0;
  compare_one_by_one<float, double>(xs.subspan(rest), ys.subspan(rest), found);
}

void compare_numbers(const at::Tensor& a, const at::Tensor& b, TensorDifference& found) {
  if (a.scalar_type() == at::kFloat)
    return compare_floats(numbers_in<float>(a), numbers_in<float>(b), found);
  // A double would round these.
  if (a.scalar_type() == at::kLong)
    return compare_one_by_one<std::int64_t, long double>(numbers_in<std::int64_t>(a),
                                                         numbers_in<std::int64_t>(b), found);
  if (a.scalar_type() == at::kUInt64)
    return compare_one_by_one<std::uint64_t, long double>(numbers_in<std::uint64_t>(a),
                                                          numbers_in<std::uint64_t>(b), found);
  for (std::int64_t start = 0; start < a.numel(); start += kSliceElements) {
    const auto as = [&](const at::Tensor& all, at::ScalarType dtype) {
      return all.slice(0, start, start + kSliceElements).to(dtype);
    };
    if (fits_float(a)) {
      compare_floats(numbers_in<float>(as(a, at::kFloat)), numbers_in<float>(as(b, at::kFloat)),
                     found);
    } else if (a.is_complex()) {
      compare_one_by_one(numbers_in<std::complex<double>>(as(a, at::kComplexDouble)),
                         numbers_in<std::complex<double>>(as(b, at::kComplexDouble)), found);
    } else {
      compare_one_by_one(numbers_in<double>(as(a, at::kDouble)),
                         numbers_in<double>(as(b, at::kDouble)), found);
    }
  }
}

// Of one pair's bytes, in the first tensor's order of dimensions.
struct Portion {
  std::size_t pair;
  std::uint64_t offset;
  std::uint64_t size;
};

// A portion that is one of the file's blocks is read and verified in place, with no copy.
std::uint64_t size_of_portion(const Value& tensor, std::uint64_t offset, std::uint64_t rest) {
  const std::uint64_t most = std::min(rest, kChunkBytes);
  const auto* const stored = tensor.get_if<Stored>();
  if (stored == nullptr || !(*stored)->payload || !is_dense((*stored)->shape, (*stored)->strides))
    return most;
  const std::uint64_t start = (*stored)->offset + offset;
  const std::vector<Block>& blocks = (*stored)->payload->blocks;
  const auto block = std::ranges::upper_bound(blocks, start, {}, &Block::end);
  const std::uint64_t in_block = block == blocks.end() ? most : block->end() - start;
  return in_block % c10::elementSize((*stored)->dtype) == 0 ? std::min(most, in_block) : most;
}

TensorDifference compare_portion(const TensorPair& pair, const StoredAs& as, const Portion& portion,
                                 Ring& ring) {
  const std::span<std::byte> first = ring.buffer(portion.size);
  const std::span<std::byte> second = ring.buffer(kChunkBytes + portion.size).last(portion.size);
  read_run(pair.first, pair.path, as, portion.offset, first, ring);
  read_run(pair.second, pair.path, as, portion.offset, second, ring);
  TensorDifference found{.has_other_bits =
                             std::memcmp(first.data(), second.data(), portion.size) != 0};
  const auto elements = [&](std::span<std::byte> bytes) {
    const auto count = static_cast<std::int64_t>(portion.size / c10::elementSize(as.dtype));
    return tensor_over(borrowed_storage(bytes), as.dtype, {count}, {1});
  };
  if (found.has_other_bits && is_numeric(as.dtype))
    compare_numbers(elements(first), elements(second), found);
  return found;
}

}  // namespace

std::string TensorDifference::text() const {
  if (!is_numeric) return "the bits differ";
  if (differing == 0) return "equal as numbers, but not in their bits";
  const std::string count = c10::str(differing, " of ", elements, " elements differ");
  if (non_finite == 0) return c10::str(count, ", by at most ", largest);
  return c10::str(count, ", ", non_finite, " by a NaN or an inf",
                  non_finite < differing ? c10::str(" and the rest by at most ", largest) : "");
}

std::vector<TensorDifference> differences_of(const std::vector<TensorPair>& pairs,
                                             const WorkOptions& work) {
  std::vector<TensorDifference> totals;
  std::vector<Extent> layouts;
  std::vector<Portion> portions;
  std::uint64_t bytes = 0;
  for (const TensorPair& pair : pairs) {
    const TensorInfo info = *info_of(pair.first);
    const std::uint64_t size =
        layouts.emplace_back(extent_of(pair.first, /*row_major=*/false)).size;
    for (std::uint64_t at = 0; at < size; at += portions.back().size)
      portions.push_back({totals.size(), at, size_of_portion(pair.first, at, size - at)});
    totals.push_back({.is_numeric = is_numeric(info.dtype), .elements = info.numel()});
    bytes += size;
  }
  std::mutex mutex;
  run_workers(portions.size(), Bound::by_storage, work, 0, bytes, [&](TaskQueue& queue) {
    const Streams none;
    Ring ring(none, /*is_busy=*/true);
    for (auto next = queue.next(0); next; next = queue.next(portions[*next].size)) {
      const Portion& portion = portions[*next];
      const TensorPair& pair = pairs[portion.pair];
      const TensorDifference found = compare_portion(
          pair, {info_of(pair.first)->dtype, layouts[portion.pair].strides}, portion, ring);
      const std::scoped_lock lock(mutex);
      TensorDifference& total = totals[portion.pair];
      total.has_other_bits |= found.has_other_bits;
      total.differing += found.differing;
      total.non_finite += found.non_finite;
      total.largest = std::max(total.largest, found.largest);
    }
  });
  return totals;
}

}  // namespace optstate::detail
