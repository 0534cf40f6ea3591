// A schema's rules as constant data. optstatec emits these tables and the runtime interprets them.
// Each text member holds the attribute of the same name (docs/schemas.md), or is empty.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace optstate::detail {

enum class FieldType : std::uint8_t { boolean, integer, real, string, tensor, table, object, any };
enum class Container : std::uint8_t { none, list, string_map, int_map };

struct TableSpec;

struct FieldSpec {
  std::string_view name{};
  FieldType type{};  // Of the items, in a container.
  Container container{};
  const TableSpec* table{};
  std::string_view fallback{};  // The default, as an expression.
  std::string_view choices{};   // An enum's names, separated by commas.
  std::string_view wire{};
  std::string_view was{};
  std::string_view when{};
  std::string_view check{};
  std::string_view init{};
  std::string_view form{};
  std::string_view class_name{};
  std::string_view shape{};
  std::string_view dtype{};
  std::string_view device{};
  std::string_view strides{};
  std::string_view length{};
  std::string_view null_items{};
  bool counter{};
  bool optional{};
  bool nullable{};
  bool backfill{};
  bool hint{};
  bool sparse{};
};

struct TableSpec {
  std::span<const FieldSpec> fields{};
  bool open{};
};

struct SchemaSpec {
  std::string_view kind{};
  std::int64_t version = 1;
  const TableSpec* group{};
  const TableSpec* state{};
  const TableSpec* global{};
  std::span<const FieldSpec> constants{};
  bool ordered{};
  bool eager{};
  bool first_param_only{};
};

/// Where a record keeps the keys that its table does not declare. No field can have this name.
inline constexpr std::string_view kExtraKey = "**";

}  // namespace optstate::detail
