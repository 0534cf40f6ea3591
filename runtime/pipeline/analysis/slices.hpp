#pragma once

#include <cstdint>

#include "device/transfer.hpp"
#include "schema/check_tensor.hpp"
#include "state/pieces.hpp"

namespace optstate::detail {

/// The part of a strided tensor in `box`. It verifies nothing; see checked_on_read().
inline at::Tensor slice_of(const Value& tensor, const Box& box) {
  const Value part = window(tensor, box);
  return part.is<at::Tensor>() ? part.as<at::Tensor>() : fetch_now(part, /*verify=*/false, 1);
}

/// Calls `visit` on boxes that tile `box`, each small enough to hold and to widen.
template <class Visit>
void for_each_slice(Box box, const Visit& visit, std::int64_t most_elements = 1 << 18) {
  if (box.numel() <= most_elements) {
    if (box.numel() > 0) visit(box);
    return;
  }
  std::size_t dim = 0;
  while (box.sizes[dim] == 1) ++dim;
  const std::int64_t size = box.sizes[dim];
  box.sizes[dim] = size / 2;
  for_each_slice(box, visit, most_elements);
  box.offsets[dim] += size / 2;
  box.sizes[dim] = size - (size / 2);
  for_each_slice(box, visit, most_elements);
}

/// Whether ATen can compute with the dtype's values, as opposed to only carrying its bits.
inline bool is_numeric(at::ScalarType dtype) {
  return c10::isComplexType(dtype) || can_cast(dtype, at::kDouble) ||
         c10::isIntegralType(dtype, /*includeBool=*/true);
}

// Clang and GCC mangle const_data_ptr<T> differently, so it may not link with libtorch 2.9.
template <class T>
std::span<const T> numbers_in(const at::Tensor& dense) {
  return {static_cast<const T*>(dense.const_data_ptr()), static_cast<std::size_t>(dense.numel())};
}

inline at::Tensor widened(const at::Tensor& tensor) {
  return tensor.to(tensor.is_complex() ? at::kComplexDouble : at::kDouble);
}

}  // namespace optstate::detail
