// The names and members of a plain struct.
#pragma once

#include <array>
#include <concepts>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#if __has_include(<boost/pfr/core_name.hpp>)
#include <boost/pfr/core.hpp>
#include <boost/pfr/core_name.hpp>
#endif

namespace optstate::detail {

/// Keeps a struct that cannot be saved from adding errors after its static_assert.
struct NoStructFields {
  static constexpr std::array<std::string_view, 0> kNames{};
  static auto tie(auto& /*object*/) { return std::tie(); }
};

/// The library's own structs specialize this, so that only a user's need Boost.PFR.
template <class T>
struct StructFields : NoStructFields {
#if __has_include(<boost/pfr/core_name.hpp>)
  static_assert(sizeof(T) == 0,
                "optstate: a struct that a checkpoint holds can have no base class and no C array; "
                "make the base a member, use std::array, or specialize optstate::Saver");
#else
  static_assert(sizeof(T) == 0,
                "optstate: saving a plain struct needs the headers of Boost 1.84 or later");
#endif
};

#if __has_include(<boost/pfr/core_name.hpp>)
template <class T>
struct AnyBaseOf {
  template <class Base>
    requires(std::is_base_of_v<Base, T> && !std::same_as<Base, T>)
  operator Base() const;
};

template <class T, std::size_t Index>
struct AnyFieldOf {
  template <class Field>
    requires(!std::same_as<Field, T>)
  operator Field() const;
};

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
#pragma GCC diagnostic ignored "-Wmissing-braces"
// A field that has no default must be given too, so more and more of them are tried.
template <class T, std::size_t... I>
constexpr bool has_base() {
  constexpr std::size_t kMostFields = 32;
  if constexpr (requires { T{AnyBaseOf<T>(), AnyFieldOf<T, I>()...}; }) {
    return true;
  } else if constexpr (std::default_initializable<T> || sizeof...(I) == kMostFields) {
    return false;
  } else {
    return has_base<T, I..., sizeof...(I)>();
  }
}

// Boost.PFR counts each element as a field. Braces take them so, and parentheses do not.
template <class T, std::size_t... I>
constexpr bool has_c_array(std::index_sequence<I...> /*fields*/) {
#ifdef __cpp_aggregate_paren_init
  return requires { T{AnyFieldOf<T, I>()...}; } && !requires { T(AnyFieldOf<T, I>()...); };
#else
  return false;
#endif
}
#pragma GCC diagnostic pop

template <class T>
  requires(!has_base<T>()) &&
          (!has_c_array<T>(std::make_index_sequence<boost::pfr::tuple_size_v<T>>()))
struct StructFields<T> {
  static constexpr auto kNames = boost::pfr::names_as_array<T>();
  static auto tie(auto& object) { return boost::pfr::structure_tie(object); }
};
#endif

}  // namespace optstate::detail
