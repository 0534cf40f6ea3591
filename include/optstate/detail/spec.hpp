// A schema's fields as constant data, which optstatec emits. Each text member holds the attribute
// of the same name (docs/reference/schemas.md), or is empty.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace optstate::detail {

enum class FieldType : std::uint8_t {
  boolean,
  integer,
  real,
  string,
  dtype,
  tensor,
  table,
  object,
  any
};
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
  std::string_view values{};
  std::string_view item_when{};
  bool initialize{};
  bool deprecated{};
  bool setting{};
};

struct TableSpec {
  std::span<const FieldSpec> fields{};
  bool open{};
};

/// Where a wrapper's state_dict() has the optimizer inside it, and its own state. Each key may be
/// empty.
struct WrapperSpec {
  std::string_view inner_key{};
  std::string_view state_key{};
  /// Whether that state is keyed by (group, position) and not by number.
  bool by_pairs{};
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
  std::string_view migrate{};
  std::string_view predicate{};
  std::string_view check{};
  std::optional<WrapperSpec> wrapper{};
};

/// The attributes that hold a rule.
enum class Attribute : std::uint8_t { when, check, init, shape, dtype, length, item_when };

/// Empty if the field has no such rule.
constexpr std::string_view text_of(const FieldSpec& field, Attribute attribute) {
  constexpr std::string_view FieldSpec::* kMembers[] = {
      &FieldSpec::when,  &FieldSpec::check,  &FieldSpec::init,     &FieldSpec::shape,
      &FieldSpec::dtype, &FieldSpec::length, &FieldSpec::item_when};
  return field.*kMembers[static_cast<std::size_t>(attribute)];
}

/// What a rule's value depends on. Fields are given by their positions in their tables.
struct Reads {
  bool param = false;
  bool params = false;
  bool index = false;
  bool outer = false;
  bool name = false;
  bool data = false;  // It computes a tensor, from the elements of others.
  std::vector<std::size_t> self{};
  std::vector<std::size_t> group{};
  std::vector<std::size_t> global{};
};

enum class Strides : std::uint8_t { param, contiguous, saved };

/// Where a new tensor for a field belongs.
struct Placement {
  Strides strides = Strides::param;
  bool on_cpu = false;
};

constexpr Placement placement_of(const FieldSpec& field) {
  const bool follows = field.strides == "param" || (field.strides.empty() && field.shape.empty());
  const Strides other = field.strides == "contiguous" ? Strides::contiguous : Strides::saved;
  return {follows ? Strides::param : other, field.device == "cpu"};
}

/// Where a nested table keeps the keys that it does not declare. No field can have this name.
inline constexpr std::string_view kExtraKey = "**";

}  // namespace optstate::detail
