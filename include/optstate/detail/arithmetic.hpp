// Python's arithmetic, for generated rules and the interpreter alike. It is compiled into the
// library, so that a program's own floating-point flags cannot change a rule's value.
#pragma once

#include <c10/util/DimVector.h>

#include <compare>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <string_view>

#include "optstate/detail/tensor_info.hpp"

namespace optstate::detail::rule {

/// Thrown where a rule has no value.
struct Undefined : std::runtime_error {
  using runtime_error::runtime_error;
};
[[noreturn]] void throw_none();

using Integer = std::int64_t;

// Each for two Integers or two doubles. The templates below choose as Python does.
template <class T>
struct Exact {
  static T add(T a, T b);
  static T subtract(T a, T b);
  static T multiply(T a, T b);
  static double divide(T a, T b);
  static T floor_divide(T a, T b);
  static T modulo(T a, T b);
  static T power(T a, T b);
  static double sqrt(T a);
  static T abs(T a);
  static Integer floor(T a);
  static Integer ceil(T a);
  static Integer round(T a);
  static Integer truncate(T a);
  static double log2(T a);
};

template <class T>
concept Number = std::is_arithmetic_v<T> && !std::same_as<T, bool>;
template <class... T>
using Common = std::conditional_t<(std::integral<T> && ...), Integer, double>;

// clang-format off
template <Number A, Number B> auto add(A a, B b) { return Exact<Common<A, B>>::add(a, b); }
template <Number A, Number B> auto subtract(A a, B b) { return Exact<Common<A, B>>::subtract(a, b); }
template <Number A, Number B> auto multiply(A a, B b) { return Exact<Common<A, B>>::multiply(a, b); }
template <Number A, Number B> auto divide(A a, B b) { return Exact<Common<A, B>>::divide(a, b); }
template <Number A, Number B> auto floor_divide(A a, B b) { return Exact<Common<A, B>>::floor_divide(a, b); }
template <Number A, Number B> auto modulo(A a, B b) { return Exact<Common<A, B>>::modulo(a, b); }
template <Number A, Number B> auto power(A a, B b) { return Exact<Common<A, B>>::power(a, b); }
template <Number A> double sqrt(A a) { return Exact<Common<A>>::sqrt(a); }
template <Number A> auto negate(A a) { return multiply(-1, a); }
template <Number A> auto abs(A a) { return Exact<Common<A>>::abs(a); }
template <Number A> Integer floor(A a) { return Exact<Common<A>>::floor(a); }
template <Number A> Integer ceil(A a) { return Exact<Common<A>>::ceil(a); }
template <Number A> Integer round(A a) { return Exact<Common<A>>::round(a); }
template <Number A> Integer truncate(A a) { return Exact<Common<A>>::truncate(a); }
template <Number A> double log2(A a) { return Exact<Common<A>>::log2(a); }
// clang-format on

/// With no rounding, which would make 2**53 + 1 equal to 2.0**53.
std::partial_ordering compare_exactly(Integer a, double b);

template <Number A, Number B>
std::partial_ordering compare(A a, B b) {
  if constexpr (std::integral<A> == std::integral<B>) {
    return static_cast<Common<A>>(a) <=> static_cast<Common<B>>(b);
  } else if constexpr (std::integral<A>) {
    return compare_exactly(a, b);
  } else {
    return 0 <=> compare_exactly(b, a);
  }
}

/// Of two integers or two doubles. As in Python, the first is kept unless the second beats it.
template <Number A, Number B>
  requires(std::integral<A> == std::integral<B>)
Common<A, B> min(A a, B b) {
  return b < a ? b : a;
}
template <Number A, Number B>
  requires(std::integral<A> == std::integral<B>)
Common<A, B> max(A a, B b) {
  return b > a ? b : a;
}

// Dtypes, as `torch` names them.
// clang-format off
inline constexpr at::ScalarType bool_ = at::kBool, uint8 = at::kByte, uint16 = at::kUInt16,
    uint32 = at::kUInt32, uint64 = at::kUInt64, int8 = at::kChar, int16 = at::kShort,
    int32 = at::kInt, int64 = at::kLong, float16 = at::kHalf, bfloat16 = at::kBFloat16,
    float32 = at::kFloat, float64 = at::kDouble, complex32 = at::kComplexHalf,
    complex64 = at::kComplexFloat, complex128 = at::kComplexDouble, float8_e5m2 = at::kFloat8_e5m2,
    float8_e4m3fn = at::kFloat8_e4m3fn, float8_e5m2fnuz = at::kFloat8_e5m2fnuz,
    float8_e4m3fnuz = at::kFloat8_e4m3fnuz, float8_e8m0fnu = at::kFloat8_e8m0fnu;
// clang-format on

using Shape = c10::DimVector;

/// `_` in a shape.
struct AnySize {};
inline constexpr Integer kAnySize = -1;

/// An item of `[...]`: a size, `_`, or a shape to unpack.
struct Sizes {
  Sizes(Integer size);
  Sizes(AnySize /*wildcard*/) : sizes{kAnySize} {}
  Sizes(at::IntArrayRef shape) : sizes(shape) {}
  Sizes(Shape shape) : sizes(std::move(shape)) {}

  Shape sizes;
};

Shape shape(std::initializer_list<Sizes> items);
inline bool same(at::IntArrayRef a, at::IntArrayRef b) { return a == b; }
/// A negative `index` counts from the end.
std::size_t position(std::size_t size, Integer index);
Integer item(at::IntArrayRef shape, Integer index);
Integer sum(at::IntArrayRef shape);
Integer argmax(at::IntArrayRef shape);
Shape repeat(at::IntArrayRef shape, Integer count);
/// Multiplies neighbouring sizes, from the left, for as long as they stay within `limit`.
Shape merged(at::IntArrayRef shape, Integer limit);
Integer prod(at::IntArrayRef shape);
Integer min_of(at::IntArrayRef shape);
Integer max_of(at::IntArrayRef shape);
Shape slice(at::IntArrayRef shape, std::optional<Integer> begin, std::optional<Integer> end);

inline bool is_in(std::string_view part, std::string_view text) {
  return text.find(part) != std::string_view::npos;
}
inline bool startswith(std::string_view text, std::string_view part) {
  return text.starts_with(part);
}
inline bool endswith(std::string_view text, std::string_view part) { return text.ends_with(part); }

/// What a `shape` or `dtype` rule allows, in order of preference. Nothing stands for `any`.
using Shapes = c10::SmallVector<std::optional<Shape>, 2>;
using Dtypes = c10::SmallVector<std::optional<at::ScalarType>, 4>;

template <class Allowed>
Allowed either(std::initializer_list<Allowed> alternatives) {
  Allowed all;
  for (const Allowed& some : alternatives) all.append(some.begin(), some.end());
  return all;
}

bool allows(const Shapes& allowed, at::IntArrayRef shape);
bool allows(const Dtypes& allowed, at::ScalarType dtype);
inline bool allows(at::IntArrayRef only, at::IntArrayRef shape) { return only == shape; }
inline bool allows(at::ScalarType only, at::ScalarType dtype) { return only == dtype; }

}  // namespace optstate::detail::rule
