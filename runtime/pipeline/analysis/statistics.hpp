// The range and the norm of a tensor's values, at the speed of memory.
#pragma once

#include <ATen/core/Tensor.h>

#include <cmath>
#include <cstdint>
#include <limits>

namespace optstate::detail {

/// The range and the norm are those of the finite elements. A complex one counts as its magnitude.
struct Statistics {
  std::int64_t elements = 0;
  std::int64_t non_finite = 0;
  std::int64_t nans = 0;  // Among those, as are the next.
  std::int64_t negative_infinities = 0;
  double min = std::numeric_limits<double>::infinity();
  double max = -std::numeric_limits<double>::infinity();
  long double squares = 0;  // Of doubles, which would overflow.

  bool has_range() const { return elements > non_finite; }
  double norm() const { return static_cast<double>(std::sqrt(squares)); }
  void add(const Statistics& other);
};

/// Of a numeric tensor on the CPU.
Statistics statistics_of(const at::Tensor& tensor);

}  // namespace optstate::detail
