// Loops over a tensor's numbers that keep up with memory.
#pragma once

#include <cstdint>
#include <span>

#include "schema/check_tensor.hpp"

namespace optstate::detail {

/// Whether ATen can compute with the dtype's values, as opposed to only carrying its bits.
inline bool is_numeric(at::ScalarType dtype) {
  return c10::isComplexType(dtype) || can_cast(dtype, at::kDouble) ||
         c10::isIntegralType(dtype, /*includeBool=*/true);
}

/// So many stay in the cache once they are cast, and ATen casts them on the calling thread.
inline constexpr std::int64_t kSliceElements = 16384;

inline bool fits_float(const at::Tensor& tensor) {
  return tensor.is_floating_point() && tensor.element_size() <= 4;
}

// Clang and GCC mangle const_data_ptr<T> differently, so it may not link with libtorch 2.9.
template <class T>
std::span<const T> numbers_in(const at::Tensor& dense) {
  return {static_cast<const T*>(dense.const_data_ptr()), static_cast<std::size_t>(dense.numel())};
}

/// A compiler vectorizes an inner loop of this fixed length. That is two vectors, so unrolling it
/// twice keeps its totals in registers.
inline constexpr std::size_t kLanes = 16;

#ifdef __x86_64__
template <class Body>
[[gnu::target("avx2"), gnu::flatten]] auto with_avx2(const Body& body) {
  return body();
}
#endif

/// Calls `body`, compiled for the widest vectors that this processor has.
template <class Body>
auto vectorized(const Body& body) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return with_avx2(body);
#endif
  return body();
}

}  // namespace optstate::detail
