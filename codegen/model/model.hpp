// What a schema file declares, in the schema's own terms. The front end builds it; everything
// after that takes it const.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "expression/names.hpp"
#include "expression/reads.hpp"
#include "optstate/detail/spec.hpp"

namespace optstate::codegen {

using detail::Container;
using detail::FieldType;

struct Source {
  std::string path;  // As shown in diagnostics.
  std::string text;
};

struct Location {
  const Source* source = nullptr;
  std::size_t offset = 0;
};

struct Attribute {
  std::string value;  // Empty for a flag.
  Location name_at;
  Location value_at;  // Inside the quotes.
  /// Where each character of the value was written, if that is not one run from `value_at`.
  std::vector<Location> origins{};
  std::string as_written{};  // If `let` fields have been written out in the value.

  Location location_of(std::size_t offset) const {
    if (origins.empty()) return {value_at.source, value_at.offset + offset};
    return origins[std::min(offset, origins.size() - 1)];
  }
};

struct Declaration {
  std::string name;
  std::vector<std::string> doc;
  std::map<std::string, Attribute, std::less<>> attributes;
  Location at;

  bool has(std::string_view attribute) const { return attributes.contains(attribute); }
  std::string_view text(std::string_view attribute) const {
    const auto found = attributes.find(attribute);
    return found == attributes.end() ? std::string_view() : found->second.value;
  }
};

struct TypeDeclaration : Declaration {
  std::vector<std::string> scope;  // The namespace's components.
};

struct Enum : TypeDeclaration {
  std::vector<std::string> names;
  std::vector<std::string> values;  // As files have them.
};

struct Table;

struct Field : Declaration {
  FieldType type = FieldType::any;
  Container container = Container::none;
  const Table* table = nullptr;
  const Enum* choices = nullptr;
  std::string fallback;  // The default as an expression; empty if the schema gives none.
  bool nullable = false;

  bool is_scalar() const { return container == Container::none && type <= FieldType::dtype; }
  /// Whether a valid record can lack it after defaults are filled in.
  bool may_be_absent() const { return has("optional") || has("when") || has_alternatives; }
  expression::WireName wire() const {
    return expression::parse_wire_name(has("wire") ? text("wire") : name);
  }

  bool has_alternatives = false;  // Another field of its table has the same wire name.
  std::vector<Field> lets;        // For a table: those above it, which the table's rules may use.
};

/// Whether the attribute is asked for each item of a list.
inline bool is_per_item(const Field& field, std::string_view attribute) {
  return field.container == Container::list && (attribute == "shape" || attribute == "dtype" ||
                                                attribute == "init" || attribute == "item_when");
}

struct Table : TypeDeclaration {
  std::vector<Field> fields;  // With mix-ins spliced in.
  std::vector<Field> lets;    // Named expressions, which the fields' rules have written out.

  bool is_tuple() const { return !fields.empty() && fields.front().wire().key.empty(); }
  const Field* find(std::string_view field_name) const {
    for (const Field& field : fields) {
      if (field.name == field_name) return &field;
    }
    return nullptr;
  }
};

struct Optimizer : TypeDeclaration {
  std::int64_t version = 1;
  const Table* group = nullptr;
  const Table* state = nullptr;
  const Table* global = nullptr;
  bool eager = false;
  bool first_param_only = false;
  std::vector<Field> constants;
  std::optional<Field> inner;  // Of a wrapper.
  Declaration state_field;

  std::string_view kind() const { return text("optimizer"); }
};

/// What the rules of `table` can name.
inline expression::Names names_for(const Optimizer& optimizer, const Table& table) {
  expression::Names names;
  const auto add = [](const Table* scope, expression::Names::List& out) {
    for (std::size_t i = 0; scope != nullptr && i < scope->fields.size(); ++i)
      out.push_back(scope->fields[i].name);
  };
  add(&table, names.self);
  add(optimizer.group, names.group);
  add(optimizer.global, names.global);
  for (const Field& constant : optimizer.constants) names.constants.push_back(constant.name);
  for (const Field& field : table.fields) {
    if (field.type == FieldType::tensor) names.tensors.push_back(field.name);
  }
  return names;
}

/// Whether the class's initialize() makes the field, or a part of it.
inline bool is_left_to_class(const Field& field) {
  return field.has("initialize") ||
         (field.table != nullptr && std::ranges::any_of(field.table->fields, is_left_to_class));
}

/// Deques, since members point at each other. Each table comes after those that it uses.
struct Model {
  Model() = default;
  Model(Model&&) = default;  // NOLINT(performance-noexcept-move-constructor): a deque's allocates.
  Model& operator=(Model&&) = default;

  std::deque<Source> sources;  // The schema, then all that it includes.
  std::deque<Enum> enums;
  std::deque<Table> tables;
  std::vector<Optimizer> optimizers;
};

}  // namespace optstate::codegen
