// A schema's fields, with their keys worked out and their rules ready to ask.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "expression/names.hpp"
#include "optstate/schema.hpp"
#include "state/value_rule.hpp"

namespace optstate::detail {

struct Rule : Formula {
  std::string_view text;
  std::size_t number = 0;  // Among the schema's rules.

  /// Whether it may have had another value when the state was made.
  bool uses_options() const { return !reads.group.empty() || !reads.global.empty(); }
};

struct FieldRules;

struct TableRules {
  const TableSpec* spec = nullptr;
  std::vector<FieldRules> fields;  // With {}, Clang would need FieldRules complete.
  bool open = false;
  bool has_conditions = false;
  bool is_tuple = false;
  bool needs_initialize = false;  // The class's own code makes some of its fields.

  const FieldRules* find(std::string_view name) const;
  Record blank() const { return Record(*spec); }
};

struct FieldRules {
  /// Whether a file may hold the field under `key`, by its wire name or an earlier one.
  bool is_stored_at(const Key& key) const;

  const FieldSpec& spec;
  std::size_t slot;
  expression::WireName wire;
  Placement placement;
  std::vector<expression::WireName> aliases{};
  std::vector<std::string_view> choices{};
  std::optional<Value> fallback{};
  std::optional<Rule> when{};
  std::optional<Rule> check{};
  std::optional<Rule> init{};
  std::optional<Rule> shape{};
  std::optional<Rule> dtype{};
  std::optional<Rule> length{};
  std::optional<Rule> item_when{};
  ValueRule values{};
  TableRules table{};
  bool shares_key = false;
  bool is_numbered = false;  // Under its wire name or an earlier one.
  /// For each step of its wire name that leads into a tuple, how many items that may have.
  std::vector<std::size_t> tuple_sizes{};
  /// Slots of the fields that share this wire name, itself included. Empty for all but the first of
  /// them, which stands for the whole set.
  std::vector<std::size_t> alternatives{};
};

struct SchemaRules {
  const SchemaSpec& spec;
  SchemaHooks hooks;
  TableRules group{};  // Always open: schedulers and users add keys.
  TableRules state{};
  TableRules global{};          // Always open: PyTorch lets state hold any other key.
  std::optional<Rule> check{};  // On every parameter.
  bool uses_names = false;
  bool uses_totals = false;  // Some rule reads `params`.
  /// As a file carries it. Empty for the stand-in of a class that has no schema.
  std::string encoded{};
};

inline const SchemaRules& rules_of(const Schema& schema) { return Access::rules(schema); }

}  // namespace optstate::detail
