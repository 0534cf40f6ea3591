#include "frontend/check.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <regex>
#include <set>

#include "frontend/type_check.hpp"
#include "model/attributes.hpp"

namespace optstate::codegen {
namespace {

std::string_view describe(Target target) {
  switch (target) {
    case Target::optimizer: return "the table that has the 'optimizer' attribute";
    case Target::state_scope: return "an optimizer's 'state' field";
    case Target::table: return "a table of fields";
    case Target::field: return "a field";
    case Target::integer: return "an integer field";
    case Target::number: return "a number field";
    case Target::scalar: return "a number, bool, string or enum field";
    case Target::scalar_or_tensor: return "a tensor, number, bool or string field";
    case Target::tensor: return "an optstate.Tensor field";
    case Target::object: return "an optstate.Object field";
    case Target::list: return "a list field";
    case Target::nested_table: return "a field that is one table";
  }
  return {};
}

bool applies(Target target, const Field& field) {
  switch (target) {
    case Target::field: return true;
    case Target::integer: return field.type == FieldType::integer;
    case Target::number: return field.type == FieldType::integer || field.type == FieldType::real;
    case Target::scalar: return field.is_scalar();
    case Target::scalar_or_tensor: return field.type <= FieldType::tensor;
    case Target::tensor: return field.type == FieldType::tensor;
    case Target::object: return field.type == FieldType::object;
    case Target::list: return field.container != Container::none;
    default: return false;  // A well-placed mix-in has been spliced away by now.
  }
}

template <class Predicate>
void check_targets(const Declaration& declaration, Diagnostics& diagnostics, Predicate fits) {
  for (const auto& [name, attribute] : declaration.attributes) {
    const Target target = find_attribute(name)->target;
    if (!fits(target)) {
      diagnostics.error(attribute.name_at,
                        fmt::format("'{}' belongs on {}", name, describe(target)));
    }
  }
}

void check_identifier(const std::string& name, Location at, Diagnostics& diagnostics) {
  const bool capital_follows = name.size() > 1 && name[1] >= 'A' && name[1] <= 'Z';
  if (name.starts_with("__") || (name.starts_with('_') && capital_follows)) {
    diagnostics.error(at, fmt::format("C++ reserves the name '{}'; choose another", name));
  }
}

void check_type_name(const TypeDeclaration& type, Diagnostics& diagnostics) {
  check_identifier(type.name, type.at, diagnostics);
  for (const std::string& part : type.scope) check_identifier(part, type.at, diagnostics);
}

void check_field(const Field& field, Diagnostics& diagnostics) {
  check_identifier(field.name, field.at, diagnostics);
  check_targets(field, diagnostics, [&](Target target) { return applies(target, field); });
  const auto exclude = [&](std::string_view name, bool conflict, std::string_view why) {
    if (!conflict || !field.has(name)) return;
    diagnostics.error(field.attributes.find(name)->second.name_at,
                      fmt::format("'{}' {}", name, why));
  };
  const bool has_value = !field.fallback.empty() && field.fallback != "None";
  exclude("optional", has_value, "conflicts with a default, which fills in an absent field");
  exclude("backfill", field.has("optional"), "conflicts with 'optional', which is never created");
  exclude("init", field.has("optional"), "conflicts with 'optional', which is never created");
  exclude("backfill", field.text("init") == "param",
          "cannot copy a parameter that is still loading");
  exclude("hint", field.fallback.empty(), "needs a default");
  exclude("length", field.has("keys"), "does not apply to a map; use check: \"len(...)\"");
  if (field.wire().index && field.may_be_absent()) {
    diagnostics.error(field.at, "an item of a tuple is always present and has no alternatives");
  }
}

void check_wire_names(const Table& table, Diagnostics& diagnostics) {
  for (const Field& field : table.fields) {
    const expression::WireName wire = field.wire();
    std::size_t tuple_size = 0;
    for (const Field& other : table.fields) {
      const expression::WireName other_wire = other.wire();
      if (other_wire.key != wire.key) continue;
      ++tuple_size;
      if (&other < &field && (wire.index.has_value() != other_wire.index.has_value() ||
                              wire.subkey.empty() != other_wire.subkey.empty())) {
        diagnostics.error(field.at, fmt::format("'{}' and '{}' use the key '{}' in different ways",
                                                other.name, field.name, wire.key));
      }
    }
    if (wire.key.starts_with('*') && (field.text("wire") != "*" || !field.has("keys") ||
                                      field.nullable || &field != &table.fields.back())) {
      diagnostics.error(
          field.at, "only a table's last field, a map, can take all other keys with wire: \"*\"");
    }
    if (wire.index && *wire.index >= tuple_size) {
      diagnostics.error(
          field.at, fmt::format("the tuple '{}' has a gap before item {}", wire.key, *wire.index));
    }
    for (const std::string& alias : expression::split_names(field.text("was"))) {
      for (const Field& other : table.fields) {
        const std::vector<std::string> others = expression::split_names(other.text("was"));
        const bool shared = other.wire() != wire && std::ranges::count(others, alias) > 0;
        if (other.wire() == expression::parse_wire_name(alias) || shared) {
          diagnostics.error(field.attributes.at("was").value_at,
                            fmt::format("'{}' is already a name of '{}'", alias, other.name));
        }
      }
    }
  }
}

// A later field with the same wire name must be reachable.
void check_alternatives(const Table& table, Diagnostics& diagnostics) {
  for (const Field& field : table.fields) {
    for (const Field* earlier = table.fields.data(); earlier != &field; ++earlier) {
      const bool takes_all = !earlier->has("when") && earlier->is_scalar() && !earlier->choices;
      if (earlier->wire() == field.wire() && takes_all && earlier->type == field.type) {
        diagnostics.error(field.at, fmt::format("'{}' has the same wire name as '{}', which "
                                                "always matches first",
                                                field.name, earlier->name));
      }
    }
  }
}

void check_optimizer(const Optimizer& optimizer, Diagnostics& diagnostics) {
  check_type_name(optimizer, diagnostics);
  check_targets(optimizer, diagnostics, [](Target t) { return t == Target::optimizer; });
  if (optimizer.name == "Group" || optimizer.name == "State" || optimizer.name == "Global") {
    diagnostics.error(optimizer.at, "name this table after the optimizer");
  }
  const auto require = [&](const char* name, const char* pattern, std::string_view what) {
    const auto found = optimizer.attributes.find(name);
    if (found != optimizer.attributes.end() &&
        !std::regex_match(found->second.value, std::regex(pattern))) {
      diagnostics.error(found->second.value_at, fmt::format("'{}' takes {}", name, what));
    }
  };
  require("optimizer", "[a-z0-9][a-z0-9_.-]*", "a lower-case name, such as \"adamw\"");
  for (const char* name : {"migrate", "predicate"}) {
    require(name, "[a-z][A-Za-z0-9_]*", "a C++ function's name that starts in lower case");
  }
  for (const Field& constant : optimizer.constants) {
    check_identifier(constant.name, constant.at, diagnostics);
  }
  for (const Table* table : {optimizer.group, optimizer.global}) {
    if (table != nullptr && table->has("open")) {
      diagnostics.error(table->attributes.at("open").name_at,
                        "groups and optimizer-wide state keep unknown keys without 'open'");
    }
  }
  if (optimizer.group != nullptr) {
    for (const Field& field : optimizer.group->fields) {
      if (field.wire().key == "params" || field.wire().key == "param_names") {
        diagnostics.error(field.at, "PyTorch keeps a group's members under this key");
      }
    }
  }
  check_expressions(optimizer, diagnostics);
}

}  // namespace

void check_model(const Model& model, Diagnostics& diagnostics) {
  for (const Enum& declared : model.enums) {
    check_type_name(declared, diagnostics);
    check_targets(declared, diagnostics, [](Target) { return false; });
    for (const std::string& value : declared.values) {
      check_identifier(value, declared.at, diagnostics);
    }
  }
  for (const Table& table : model.tables) {
    check_type_name(table, diagnostics);
    check_targets(table, diagnostics, [](Target target) { return target == Target::table; });
    for (const Field& field : table.fields) check_field(field, diagnostics);
    check_wire_names(table, diagnostics);
    check_alternatives(table, diagnostics);
  }
  std::set<std::string_view> kinds;
  for (const Optimizer& optimizer : model.optimizers) {
    check_optimizer(optimizer, diagnostics);
    if (!kinds.insert(optimizer.kind()).second) {
      diagnostics.error(optimizer.at, fmt::format("'{}' is declared twice", optimizer.kind()));
    }
  }
}

}  // namespace optstate::codegen
