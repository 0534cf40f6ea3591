#include "optstate/detail/arithmetic.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace optstate::detail::rule {
namespace {

[[noreturn]] void overflow() { throw Undefined("it overflows"); }

template <class T>
void require_divisor(T divisor) {
  if (divisor == 0) throw Undefined("it divides by zero");
}

Integer whole(double number) {
  if (!(number >= -0x1p63 && number < 0x1p63)) overflow();
  return static_cast<Integer>(number);
}

}  // namespace

void throw_none() { throw Undefined("a value in it is None or absent"); }

template <class T>
T Exact<T>::add(T a, T b) {
  if constexpr (std::integral<T>) {
    if (T sum = 0; __builtin_add_overflow(a, b, &sum)) overflow();
  }
  return a + b;
}

template <class T>
T Exact<T>::subtract(T a, T b) {
  if constexpr (std::integral<T>) {
    if (T difference = 0; __builtin_sub_overflow(a, b, &difference)) overflow();
  }
  return a - b;
}

template <class T>
T Exact<T>::multiply(T a, T b) {
  if constexpr (std::integral<T>) {
    if (T product = 0; __builtin_mul_overflow(a, b, &product)) overflow();
  }
  return a * b;
}

template <class T>
double Exact<T>::divide(T a, T b) {
  require_divisor(b);
  if constexpr (std::integral<T>) {
    // Python rounds the exact quotient, and a double would first round such integers.
    constexpr T kExact = T{1} << 53;
    if (std::max(a, b) > kExact || std::min(a, b) < -kExact)
      return static_cast<double>(static_cast<long double>(a) / static_cast<long double>(b));
  }
  return static_cast<double>(a) / static_cast<double>(b);
}

// The remainder has the divisor's sign.
template <class T>
T Exact<T>::modulo(T a, T b) {
  require_divisor(b);
  T rest = 0;
  if constexpr (std::integral<T>) {
    rest = b == -1 ? 0 : a % b;
  } else {
    rest = std::fmod(a, b);
    if (rest == 0) return std::copysign(0.0, b);
  }
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T>
T Exact<T>::floor_divide(T a, T b) {
  require_divisor(b);
  if constexpr (std::integral<T>) {
    if (b == -1) return subtract(0, a);
    return (a / b) - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
  } else {
    // From the exact remainder: a / b may round up to a whole number, as 1 / 0.1 does.
    const double rest = std::fmod(a, b);
    const double quotient = ((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0) ? 1 : 0);
    if (quotient == 0) return std::copysign(0.0, a / b);
    const double below = std::floor(quotient);
    return quotient - below > 0.5 ? below + 1 : below;
  }
}

template <class T>
T Exact<T>::power(T a, T b) {
  if constexpr (std::integral<T>) {
    if (b < 0) throw Undefined("an integer has a negative power; write 2.0 ** n, not 2 ** n");
    const T half = b == 0 ? 1 : power(a, b / 2);
    return b % 2 == 0 ? multiply(half, half) : multiply(multiply(half, a), half);
  } else {
    const double result = std::pow(a, b);
    if (!std::isfinite(a) || !std::isfinite(b)) return result;
    if (b < 0) require_divisor(a);
    if (std::isnan(result)) throw Undefined("a negative number has a fractional power");
    if (std::isinf(result)) overflow();
    return result;
  }
}

template <class T>
double Exact<T>::sqrt(T a) {
  if (a < 0) throw Undefined("it takes the root of a negative number");
  return std::sqrt(static_cast<double>(a));
}

template <class T>
T Exact<T>::abs(T a) {
  return a > 0 ? a : subtract(0, a);
}

template <class T>
Integer Exact<T>::floor(T a) {
  return std::integral<T> ? static_cast<Integer>(a) : whole(std::floor(a));
}

template <class T>
Integer Exact<T>::ceil(T a) {
  return std::integral<T> ? static_cast<Integer>(a) : whole(std::ceil(a));
}

// Halves go to the even neighbour.
template <class T>
Integer Exact<T>::round(T a) {
  return std::integral<T> ? static_cast<Integer>(a) : whole(std::nearbyint(a));
}

template <class T>
Integer Exact<T>::truncate(T a) {
  return a < 0 ? ceil(a) : floor(a);
}

template <class T>
double Exact<T>::log2(T a) {
  if (a <= 0) throw Undefined("it takes the logarithm of a number that is not positive");
  return std::log2(static_cast<double>(a));
}

template struct Exact<Integer>;
template struct Exact<double>;

std::partial_ordering compare_exactly(Integer a, double b) {
  const std::partial_ordering rounded = static_cast<double>(a) <=> b;
  if (std::is_neq(rounded)) return rounded;
  return b >= 0x1p63 ? std::partial_ordering::less : a <=> static_cast<Integer>(b);
}

}  // namespace optstate::detail::rule
