#include "frontend/check.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <regex>
#include <set>

#include "frontend/check_keys.hpp"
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
    case Target::scalar: return "a number, bool, string, enum or dtype field";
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
    if (!fits(target) && !(name == "check" && declaration.has("optimizer"))) {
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
  exclude("hint", field.fallback.empty(), "needs a default");
  exclude("length", field.has("keys"), "does not apply to a map; use check: \"len(...)\"");
  for (const char* name : {"item_when", "default"})
    exclude(name, field.has("keys"), "does not apply to a map");
  exclude("keys", field.text("keys") == "pair", "takes \"pair\" only on a wrapper's 'state'");
  for (const char* name : {"init", "backfill", "optional"})
    exclude(name, field.has("initialize"),
            "conflicts with 'initialize', which leaves the value to the class");
  exclude("backfill", is_left_to_class(field) && !field.has("initialize"),
          "cannot create what its table leaves to initialize()");
  exclude("setting", !field.wire().is_plain() || field.has("was"),
          "takes a plain key and no 'was'");
  const bool is_late_part = field.table != nullptr && field.container == Container::none &&
                            std::ranges::any_of(field.table->fields, [](const Field& part) {
                              return part.has("when") && is_left_to_class(part);
                            });
  if (is_late_part)
    diagnostics.error(
        field.at,
        "initialize() cannot make a part of this table later; put its 'when' on this field");
}

void check_wrapper(const Optimizer& optimizer, Diagnostics& diagnostics) {
  const Declaration& state = optimizer.state_field;
  if (state.has("wire") && !(optimizer.inner && optimizer.inner->has("wire")))
    diagnostics.error(state.at,
                      "'state' takes 'wire' only beside an optstate.Optimizer that has one");
  if (state.has("keys") && (!state.has("wire") || state.text("keys") == "string"))
    diagnostics.error(state.at, R"('state' takes keys: "pair" or "int", and only with 'wire')");
  const std::string_view key = optimizer.inner ? optimizer.inner->text("wire") : "";
  if (key == "state" || key == "param_groups" || (!key.empty() && key == state.text("wire")))
    diagnostics.error(optimizer.inner->at, fmt::format("the key '{}' is taken", key));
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
  if (optimizer.eager && std::ranges::any_of(optimizer.state->fields, is_left_to_class))
    diagnostics.error(optimizer.state_field.at,
                      "'eager' state is made before initialize() can run; remove one of the two");
  for (const Table* table : {optimizer.group, optimizer.state, optimizer.global}) {
    if (table != nullptr && table->is_tuple())
      diagnostics.error(table->at, "only a nested table can be a tuple");
  }
  check_wrapper(optimizer, diagnostics);
  check_expressions(optimizer, diagnostics);
}

}  // namespace

void check_model(const Model& model, Diagnostics& diagnostics) {
  for (const Enum& declared : model.enums) {
    check_type_name(declared, diagnostics);
    check_targets(declared, diagnostics, [](Target) { return false; });
    for (const std::string& value : declared.names) {
      check_identifier(value, declared.at, diagnostics);
    }
  }
  for (const Table& table : model.tables) {
    check_type_name(table, diagnostics);
    check_targets(table, diagnostics, [](Target target) { return target == Target::table; });
    for (const Field& field : table.fields) check_field(field, diagnostics);
    check_keys(table, diagnostics);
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
