#include "cli/tensor_difference.hpp"

#include <cmath>
#include <complex>

#include "pipeline/analysis/slices.hpp"

namespace optstate::cli {
namespace {

template <class T>
void add_numbers(const at::Tensor& a, const at::Tensor& b, TensorDifference& found) {
  using Wide = std::conditional_t<std::is_same_v<T, float>, double, T>;
  const std::span<const T> xs = detail::numbers_in<T>(a);
  const std::span<const T> ys = detail::numbers_in<T>(b);
  std::int64_t differing = 0;
  double largest = 0;
  bool has_nan = false;
  for (std::size_t i = 0; i < xs.size(); ++i) {
    // NOLINTNEXTLINE(misc-redundant-expression): it finds NaN, also in a complex number.
    if (xs[i] == ys[i] || (xs[i] != xs[i] && ys[i] != ys[i])) continue;
    ++differing;
    const double distance = std::abs(Wide(xs[i]) - Wide(ys[i]));
    has_nan |= std::isnan(distance);
    largest = std::max(largest, distance);
  }
  found.differing += differing;
  if (has_nan || largest > found.largest) found.largest = has_nan ? NAN : largest;
}

void add_slices(const at::Tensor& a, const at::Tensor& b, TensorDifference& found) {
  const auto as = [](const at::Tensor& slice, at::ScalarType dtype) {
    return slice.to(dtype).contiguous();
  };
  if (a.is_complex())
    return add_numbers<std::complex<double>>(as(a, at::kComplexDouble), as(b, at::kComplexDouble),
                                             found);
  if (a.is_floating_point() && a.element_size() <= 4)
    return add_numbers<float>(as(a, at::kFloat), as(b, at::kFloat), found);
  add_numbers<double>(as(a, at::kDouble), as(b, at::kDouble), found);
}

}  // namespace

std::string TensorDifference::text() const {
  if (!is_numeric) return "the bits differ";
  if (differing == 0) return "equal as doubles, but not in their bits";
  return c10::str(differing, " of ", elements, " elements differ, by at most ", largest);
}

std::optional<TensorDifference> tensor_difference(
    const Value& a, const Value& b, const Path& path,
    const std::function<void(std::uint64_t)>& advance) {
  const detail::TensorInfo info = *detail::info_of(a);
  TensorDifference found{detail::is_numeric(info.dtype), info.numel()};
  bool same_bits = true;
  try {
    detail::for_each_slice(detail::Box::whole(info.shape), [&](const detail::Box& box) {
      const at::Tensor x = detail::slice_of(a, box);
      const at::Tensor y = detail::slice_of(b, box);
      advance(x.nbytes());
      if (Value(x) == Value(y)) return;
      same_bits = false;
      if (found.is_numeric) add_slices(x, y, found);
    });
  } catch (const Error& error) {
    Problems problems = error.problems();
    problems.front().path = path;
    throw Error("", std::move(problems));
  }
  return same_bits ? std::nullopt : std::optional(found);
}

}  // namespace optstate::cli
