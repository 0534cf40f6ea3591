#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace optstate::cli {

/// Calls `visit` on matching parts of two tensors of one shape, each small enough to widen.
template <class Visit>
void for_each_slice(const at::Tensor& a, const at::Tensor& b, const Visit& visit) {
  constexpr std::int64_t kMostElements = std::int64_t{1} << 18U;
  if (a.numel() <= kMostElements) {
    if (a.numel() > 0) visit(a, b);
  } else if (a.size(0) == 1) {
    for_each_slice(a[0], b[0], visit);
  } else {
    const std::int64_t half = a.size(0) / 2;
    for_each_slice(a.slice(0, 0, half), b.slice(0, 0, half), visit);
    for_each_slice(a.slice(0, half), b.slice(0, half), visit);
  }
}

/// Whether ATen can compute with the dtype's values, as opposed to only carrying its bits.
inline bool is_numeric(at::ScalarType dtype) {
  return c10::isComplexType(dtype) ||
         (c10::isFloatingType(dtype) && dtype != at::ScalarType::Float4_e2m1fn_x2) ||
         c10::isIntegralType(dtype, /*includeBool=*/true);
}

inline at::Tensor widened(const at::Tensor& tensor) {
  return tensor.to(tensor.is_complex() ? at::kComplexDouble : at::kDouble);
}

}  // namespace optstate::cli
