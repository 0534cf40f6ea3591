// What generated headers specialize, and the entries of their Hana field tables.
#pragma once

#include <array>
#include <boost/hana/for_each.hpp>
#include <boost/hana/tuple.hpp>
#include <cstddef>
#include <string_view>
#include <tuple>

#include "optstate/detail/spec.hpp"

namespace optstate {

/// Stands for a scope that a schema does not declare.
struct NoFields {};

namespace detail {

template <class Table>
struct TableTraits {};
template <class S>
struct SchemaTraits {};
template <class Enum>
struct EnumNames {};

template <>
struct TableTraits<NoFields> {
  static constexpr auto fields() { return boost::hana::make_tuple(); }
  static constexpr std::array<FieldSpec, 0> rules{};
  static constexpr TableSpec spec{};
};

template <class T>
concept GeneratedTable = requires { TableTraits<T>::spec; };
template <class T>
concept GeneratedSchema = requires { SchemaTraits<T>::spec; };
template <class T>
concept GeneratedEnum = requires { EnumNames<T>::names; };

/// A string literal as a template argument.
template <std::size_t N>
struct Name {
  constexpr Name(const char (&literal)[N]) {
    for (std::size_t i = 0; i < N; ++i) text[i] = literal[i];
  }
  constexpr std::string_view view() const { return {text, N - 1}; }
  char text[N]{};
};

/// A field of a generated table. `probe` reaches the member or accessor of the same name in any
/// other class, and is callable only where there is one.
template <Name FieldName, class Table, class T, class Probe>
struct Field {
  using Type = T;
  static constexpr auto literal = FieldName;
  static constexpr std::string_view name = FieldName.view();
  T Table::* member;
  Probe probe;
};

template <class ByAccessor, class ByMember>
struct Probe : ByAccessor, ByMember {
  using ByAccessor::operator();
  using ByMember::operator();
};

template <Name FieldName, class Table, class T, class ByAccessor, class ByMember>
constexpr auto make_field(T Table::* member, ByAccessor by_accessor, ByMember by_member) {
  using Both = Probe<ByAccessor, ByMember>;
  return Field<FieldName, Table, T, Both>{member, Both{by_accessor, by_member}};
}

// Unlike std::get, this fails softly when it is given an overloaded member function.
template <std::size_t Index, class Tuple>
constexpr auto item_of(Tuple& tuple) -> decltype(std::get<Index>(tuple)) {
  return std::get<Index>(tuple);
}

template <class Table>
constexpr const FieldSpec& spec_of(std::string_view name) {
  std::size_t i = 0;
  while (TableTraits<Table>::rules[i].name != name) ++i;
  return TableTraits<Table>::rules[i];
}

template <class Table, class Function>
constexpr void for_each_field(Function&& function) {
  boost::hana::for_each(TableTraits<Table>::fields(), function);
}

}  // namespace detail
}  // namespace optstate

#define OPTSTATE_REACH(expression) [](auto& host) -> decltype((expression)) { return expression; }

#define OPTSTATE_FIELD(name, member)                                                    \
  ::optstate::detail::make_field<name>(&Table::member, OPTSTATE_REACH((host.member)()), \
                                       OPTSTATE_REACH(host.member))

#define OPTSTATE_TUPLE_FIELD(name, member, tuple, index)                                  \
  ::optstate::detail::make_field<name>(                                                   \
      &Table::member, OPTSTATE_REACH(::optstate::detail::item_of<index>((host.tuple)())), \
      OPTSTATE_REACH(::optstate::detail::item_of<index>(host.tuple)))
