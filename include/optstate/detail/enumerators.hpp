// The names of any enum's values, which C++20 gives away only in a function's signature.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <type_traits>
#include <utility>

namespace optstate::detail {

/// Each value in this range is tried. One outside it has no name.
inline constexpr int kFirstEnumerator = -16;
inline constexpr int kEnumeratorCount = 272;

// The signature ends in `Phase::warmup]`, or in `(Phase)7]` for a value that has no name.
template <class Enum, Enum Chosen>
consteval auto name_in_signature() {
  const std::string_view signature = __PRETTY_FUNCTION__;
  std::size_t start = signature.size() - 1;
  while (signature[start - 1] != ':' && signature[start - 1] != ' ') {
    if (signature[--start] == ')') return std::string_view();
  }
  const bool is_number = signature[start] <= '9';
  return is_number ? std::string_view() : signature.substr(start, signature.size() - 1 - start);
}

template <class Enum, int Number>
consteval std::string_view enumerator_name() {
  constexpr auto kNumber = static_cast<std::underlying_type_t<Enum>>(Number);
  // An enum with no fixed type cannot hold every number.
  if constexpr (requires { typename std::integral_constant<Enum, static_cast<Enum>(kNumber)>; }) {
    if (static_cast<std::int64_t>(kNumber) == Number)
      return name_in_signature<Enum, static_cast<Enum>(kNumber)>();
  }
  return {};
}

template <class Enum, int... I>
consteval auto enumerator_names(std::integer_sequence<int, I...> /*offsets*/) {
  return std::array<std::string_view, sizeof...(I)>{
      enumerator_name<Enum, kFirstEnumerator + I>()...};
}

template <class Enum>
inline constexpr auto kEnumerators =
    enumerator_names<Enum>(std::make_integer_sequence<int, kEnumeratorCount>());

}  // namespace optstate::detail
