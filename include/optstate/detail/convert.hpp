// C++ values to Value and back. A generated table is a Map by field name, without absent fields.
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
at::ScalarType to_dtype(const Value& value);
/// As Python has it.
Value dtype_object(at::ScalarType dtype);
Value choice_name(std::size_t choice, std::span<const std::string_view> names);

template <class T>
Value encode(const T& value);
template <class T>
void decode(Value&& value, T& out);

/// Leaves `slot` empty if the field is absent.
template <class T>
void encode_field(const T& value, std::optional<Value>& slot) {
  if constexpr (Optional<T>) {
    if (value) slot.emplace(encode(*value));
  } else if constexpr (std::same_as<T, at::Tensor>) {
    if (value.defined()) slot.emplace(value);
  } else if (slot.emplace(encode(value)).template is<None>()) {
    slot.reset();
  }
}

/// An absent field, which is null, empties `out`, unless that is a plain scalar and cannot be
/// empty.
template <class T>
void decode_field(Value* value, T& out) {
  if (value != nullptr) {
    decode(std::move(*value), out);
  } else if constexpr (!std::is_scalar_v<T>) {
    out = T();
  }
}

template <class Table>
Map encode_table(const Table& table) {
  Map fields;
  for_each_field<Table>([&](auto field) {
    std::optional<Value> value;
    encode_field(table.*field.member, value);
    if (value) fields.insert(field.name, std::move(*value));
  });
  if constexpr (TableTraits<Table>::spec.open) {
    if (!table.extra.empty()) fields.insert(kExtraKey, table.extra);
  }
  return fields;
}

template <class Table>
void decode_table(Map& fields, Table& table) {
  for_each_field<Table>(
      [&](auto field) { decode_field(fields.find(field.name), table.*field.member); });
  if constexpr (TableTraits<Table>::spec.open) decode_field(fields.find(kExtraKey), table.extra);
}

template <class T>
Value encode(const T& value) {
  if constexpr (GeneratedTable<T>) {
    return encode_table(value);
  } else if constexpr (std::same_as<T, at::ScalarType>) {
    return dtype_object(value);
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
    decode_table(value.as<Map>(), out = T());
  } else if constexpr (std::same_as<T, at::ScalarType>) {
    out = value.is<std::int64_t>() ? static_cast<T>(to_integer(value, 0, 127)) : to_dtype(value);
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
