// C++ values to Value and back.
//
// A generated table converts to a record: a Map keyed by field name that leaves absent fields out.
// The runtime checks state as records, and turns them into PyTorch's layout and back.
#pragma once

#include <concepts>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include "optstate/detail/traits.hpp"
#include "optstate/value.hpp"

namespace optstate::detail {

template <class T>
concept Optional = std::same_as<T, std::optional<typename T::value_type>>;

template <class T>
concept MapLike = requires(T& map, typename T::key_type key) {
  { map[key] } -> std::same_as<typename T::mapped_type&>;
  Key(key);
};

template <class T>
concept Sequence = !std::same_as<T, std::string> &&
                   requires(T& list) { list.push_back(std::declval<typename T::value_type>()); };

/// Each throws Error for a value of another type, or one that does not fit.
std::int64_t to_integer(const Value& value, std::int64_t lowest, std::int64_t highest);
double to_real(const Value& value);
std::size_t to_choice(const Value& value, std::span<const std::string_view> names);
std::vector<Value>& to_items(Value& value);
Value choice_name(std::size_t choice, std::span<const std::string_view> names);

template <class T>
Value encode(const T& value);
template <class T>
void decode(Value&& value, T& out);

/// Adds a field to a record unless it is absent.
template <class T>
void encode_field(std::string_view name, const T& value, Map& record) {
  if constexpr (Optional<T>) {
    if (value) record.insert(name, encode(*value));
  } else if (Value encoded = encode(value); !encoded.is<None>()) {
    record.insert(name, std::move(encoded));
  }
}

/// An absent field empties `out`, unless `out` is a plain scalar, which cannot be empty.
template <class T>
void decode_field(std::string_view name, Map& record, T& out) {
  if (Value* const value = record.find(name)) {
    decode(std::move(*value), out);
  } else if constexpr (!std::is_scalar_v<T>) {
    out = T();
  }
}

template <class Table>
Map to_record(const Table& table) {
  Map record;
  record.reserve(TableTraits<Table>::rules.size());
  for_each_field<Table>([&](auto field) { encode_field(field.name, table.*field.member, record); });
  if constexpr (TableTraits<Table>::spec.open) {
    if (!table.extra.empty()) record.insert(kExtraKey, table.extra);
  }
  return record;
}

template <class Table>
Table from_record(Map record) {
  Table table;
  for_each_field<Table>([&](auto field) { decode_field(field.name, record, table.*field.member); });
  if constexpr (TableTraits<Table>::spec.open) decode_field(kExtraKey, record, table.extra);
  return table;
}

template <class T>
Value encode(const T& value) {
  if constexpr (GeneratedTable<T>) {
    return to_record(value);
  } else if constexpr (GeneratedEnum<T>) {
    return choice_name(static_cast<std::size_t>(value), EnumNames<T>::names);
  } else if constexpr (std::is_enum_v<T>) {
    return encode(static_cast<std::underlying_type_t<T>>(value));
  } else if constexpr (std::floating_point<T>) {
    return static_cast<double>(value);
  } else if constexpr (Optional<T>) {
    return value ? encode(*value) : Value();
  } else if constexpr (std::convertible_to<T, Value>) {
    return value;
  } else if constexpr (MapLike<T>) {
    Map entries;
    for (const auto& [key, item] : value) entries.insert(key, encode(item));
    return entries;
  } else {
    List items;
    items.reserve(value.size());
    for (const auto& item : value) items.push_back(encode<typename T::value_type>(item));
    return items;
  }
}

template <class K>
K decode_key(const Key& key) {
  K out{};
  decode(key.is_name() ? Value(key.name()) : Value(key.index()), out);
  return out;
}

template <class T>
void decode(Value&& value, T& out) {
  if constexpr (std::same_as<T, Value>) {
    out = std::move(value);
  } else if constexpr (GeneratedTable<T>) {
    out = from_record<T>(std::move(value.as<Map>()));
  } else if constexpr (GeneratedEnum<T>) {
    out = static_cast<T>(to_choice(value, EnumNames<T>::names));
  } else if constexpr (std::is_enum_v<T>) {
    std::underlying_type_t<T> number{};
    decode(std::move(value), number);
    out = static_cast<T>(number);
  } else if constexpr (std::integral<T> && !std::same_as<T, bool>) {
    // A 64-bit unsigned value is kept as the signed one with the same bits.
    using Range = std::numeric_limits<std::conditional_t<sizeof(T) == 8, std::int64_t, T>>;
    out = static_cast<T>(to_integer(value, Range::lowest(), Range::max()));
  } else if constexpr (std::floating_point<T>) {
    out = static_cast<T>(to_real(value));
  } else if constexpr (Optional<T>) {
    using Inner = typename T::value_type;
    constexpr bool kInnerTakesNone =
        Optional<Inner> || std::same_as<Inner, at::Tensor> || std::same_as<Inner, Value>;
    if (value.is<None>() && !kInnerTakesNone) {
      out.reset();
    } else {
      decode(std::move(value), out.emplace());
    }
  } else if constexpr (std::same_as<T, at::Tensor>) {
    out = value.is<None>() ? at::Tensor() : std::move(value.as<at::Tensor>());
  } else if constexpr (std::convertible_to<T, Value>) {
    out = std::move(value.as<T>());
  } else if constexpr (MapLike<T>) {
    out = T();
    for (auto& [key, item] : value.as<Map>()) {
      decode(std::move(item), out[decode_key<typename T::key_type>(key)]);
    }
  } else {
    out = T();
    for (Value& item : to_items(value)) {
      typename T::value_type decoded{};
      decode(std::move(item), decoded);
      out.push_back(std::move(decoded));
    }
  }
}

}  // namespace optstate::detail
