#pragma once

#include <cstdint>

#include "device/transfer.hpp"
#include "state/pieces.hpp"

namespace optstate::cli {

/// The part of a strided tensor in `box`. One that is still in its files has been verified.
inline at::Tensor slice_of(const Value& tensor, const detail::Box& box) {
  const Value part = detail::window(tensor, box);
  return part.is<at::Tensor>() ? part.as<at::Tensor>()
                               : detail::fetch_now(part, /*verify=*/false, 1);
}

/// Calls `visit` on boxes that tile `box`, each small enough to hold and to widen.
template <class Visit>
void for_each_slice(detail::Box box, const Visit& visit) {
  constexpr std::int64_t kMostElements = std::int64_t{1} << 19U;
  if (box.numel() <= kMostElements) {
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
