#include "emit/traits.hpp"

#include <fmt/ranges.h>

#include <array>
#include <regex>

#include "emit/cpp_names.hpp"
#include "model/attributes.hpp"
#include "model/specs.hpp"

namespace optstate::codegen {
namespace {

std::string spec_of(const Table& table) {
  return fmt::format("&TableTraits<{}>::spec", qualified_name(table));
}

// One brace-enclosed FieldSpec, wrapped at 100 columns.
std::string field_rules(const Field& field) {
  constexpr std::array kTypes = {"boolean", "integer", "real",   "string", "dtype",
                                 "tensor",  "table",   "object", "any"};
  constexpr std::array kContainers = {"none", "list", "string_map", "int_map"};
  Specs specs;
  const detail::FieldSpec spec = specs.of(field);
  std::vector<std::string> parts;
  const auto add = [&](std::string_view member, const std::string& value) {
    parts.push_back(fmt::format(".{} = {}", member, value));
  };
  const auto add_text = [&](std::string_view member, std::string_view value) {
    if (!value.empty()) add(member, string_literal(value));
  };
  add_text("name", spec.name);
  add("type", fmt::format("FieldType::{}", kTypes.at(static_cast<std::size_t>(spec.type))));
  if (spec.container != Container::none) {
    add("container",
        fmt::format("Container::{}", kContainers.at(static_cast<std::size_t>(spec.container))));
  }
  if (field.table != nullptr) add("table", spec_of(*field.table));
  add_text("fallback", spec.fallback);
  add_text("choices", spec.choices);
  for (const AttributeRule& rule : kAttributes) {
    if (rule.text != nullptr) add_text(rule.member, spec.*rule.text);
    if (rule.flag != nullptr && spec.*rule.flag) add(rule.member, "true");
  }

  std::string text = "      {" + parts.front();
  for (std::size_t i = 1; i < parts.size(); ++i) {
    const std::size_t column = text.size() - (text.rfind('\n') + 1);
    text += (column + parts[i].size() + 4 > 100 ? ",\n       " : ", ") + parts[i];
  }
  return text + "},\n";
}

std::string rules_array(std::string_view name, const std::vector<Field>& fields) {
  std::string rules;
  for (const Field& field : fields) rules += field_rules(field);
  return fmt::format("  static constexpr std::array<FieldSpec, {}> {}{};\n", fields.size(), name,
                     fields.empty() ? "{}" : "{{\n" + rules + "  }}");
}

// The last argument is the name under which a hand-written class is searched for the field.
std::string field_entry(const Field& field, const Table& table) {
  const expression::WireName wire = field.wire();
  const std::string member = member_name(field, table.fields);
  const bool in_tuple = wire.path.size() == 1 && wire.path[0].index &&
                        std::regex_match(wire.key, std::regex("[a-z][a-z0-9_]*"));
  if (in_tuple) {
    return fmt::format("OPTSTATE_TUPLE_FIELD({}, {}, {}, {})", string_literal(field.name), member,
                       identifier(wire.key), *wire.path[0].index);
  }
  return fmt::format("OPTSTATE_FIELD({}, {})", string_literal(field.name), member);
}

}  // namespace

std::string emit_table_traits(const Table& table) {
  std::vector<std::string> entries;
  entries.reserve(table.fields.size());
  for (const Field& field : table.fields)
    entries.push_back("\n        " + field_entry(field, table));
  return fmt::format(
      "template <>\nstruct optstate::detail::TableTraits<{0}> {{\n"
      "  using Table = {0};\n"
      "  static constexpr auto fields() {{\n    return boost::hana::make_tuple({1});\n  }}\n"
      "{2}  static constexpr TableSpec spec{{.fields = rules{3}}};\n}};\n",
      qualified_name(table), fmt::join(entries, ","), rules_array("rules", table.fields),
      table.has("open") ? ", .open = true" : "");
}

std::string function_name(const Optimizer& optimizer, std::string_view attribute) {
  TypeDeclaration function;
  function.name = optimizer.text(attribute);
  function.scope = optimizer.scope;
  return type_name(function);
}

std::string emit_schema_traits(const Optimizer& optimizer) {
  std::string text = fmt::format("template <>\nstruct optstate::detail::SchemaTraits<{}> {{\n",
                                 qualified_name(optimizer));
  if (!optimizer.constants.empty()) text += rules_array("constants", optimizer.constants);
  text += "  static constexpr SchemaSpec spec{\n";
  const auto add = [&](bool present, std::string_view member, const std::string& value) {
    if (present) text += fmt::format("      .{} = {},\n", member, value);
  };
  const auto add_table = [&](std::string_view member, const Table* table) {
    if (table != nullptr) add(true, member, spec_of(*table));
  };
  add(true, "kind", string_literal(optimizer.kind()));
  add(true, "version", std::to_string(optimizer.version));
  add_table("group", optimizer.group);
  add_table("state", optimizer.state);
  add_table("global", optimizer.global);
  add(!optimizer.constants.empty(), "constants", "constants");
  add(optimizer.has("ordered"), "ordered", "true");
  add(optimizer.eager, "eager", "true");
  add(optimizer.first_param_only, "first_param_only", "true");
  for (const std::string_view hook : {"migrate", "predicate"})
    add(optimizer.has(hook), hook, string_literal(optimizer.text(hook)));
  add(optimizer.has("check"), "check", string_literal(optimizer.text("check")));
  if (const std::optional<detail::WrapperSpec> wrapper = Specs().of(optimizer).wrapper) {
    add(true, "wrapper",
        fmt::format("WrapperSpec{{{}, {}, /*by_pairs=*/{}}}", string_literal(wrapper->inner_key),
                    string_literal(wrapper->state_key), wrapper->by_pairs));
  }
  text += "  };\n";
  const std::string scope = optimizer.scope.empty() ? "" : "::" + namespace_name(optimizer.scope);
  for (const std::string_view hook : {"predicate", "migrate"}) {
    if (!optimizer.has(hook)) continue;
    text += fmt::format("  static constexpr auto {} = &{}::{};\n", hook, scope,
                        function_name(optimizer, hook));
  }
  return text + "};\n";
}

}  // namespace optstate::codegen
