#include "frontend/type_check.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <functional>

#include "frontend/expression_types.hpp"
#include "frontend/warnings.hpp"
#include "model/attributes.hpp"
#include "model/implication.hpp"

namespace optstate::codegen {
namespace {

using expression::Node;
using expression::Op;

void check_init(const Field& field, const Node& node, Location at, const Surroundings& in,
                ExpressionTypes& types, Diagnostics& diagnostics) {
  if (field.type < FieldType::tensor) {
    types.require(node, item_type_of(field));
    if (field.choices != nullptr && node.op == Op::string &&
        std::ranges::count(field.choices->values, node.text) == 0)
      diagnostics.error(at, fmt::format("{} has no '{}'", field.choices->name, node.text));
  }
  if (field.type != FieldType::tensor) return;
  types.require_fill(node);
  if (is_param(node) && field.has("shape"))
    diagnostics.error(at, "a copy of the parameter has its shape; remove 'shape'");
  const expression::Names names = names_for(*in.optimizer, *in.table);
  const std::function<bool(const Node&)> copies_param = [&](const Node& part) {
    return is_tensor_valued(part, names) &&
           (is_param(part) || std::ranges::any_of(part.children, copies_param));
  };
  if (field.has("backfill") && copies_param(node))
    diagnostics.error(field.attributes.at("backfill").name_at,
                      "'backfill' cannot copy a parameter that is still loading");
}

bool is_literal_of(const Field& field, const Node& item) {
  switch (field.type) {
    case FieldType::boolean: return item.op == Op::boolean;
    case FieldType::real: return item.op == Op::real || item.op == Op::integer;
    case FieldType::integer:
      return item.op == Op::integer && (item.integer >= 0 || !field.has("counter"));
    case FieldType::string:
      return item.op == Op::string &&
             (!field.choices || std::ranges::count(field.choices->values, item.text) > 0);
    case FieldType::dtype:
      return item.op == Op::name && std::ranges::count(expression::kDtypeNames, item.text) > 0;
    case FieldType::table:
      return field.table->is_tuple() && item.op == Op::list &&
             item.children.size() == field.table->fields.size() &&
             std::ranges::all_of(field.table->fields, [&](const Field& part) {
               const std::vector<expression::WireStep> path = part.wire().path;
               const std::size_t index = path.size() == 1 ? path[0].index.value_or(-1) : -1;
               return part.is_scalar() && index < item.children.size() &&
                      is_literal_of(part, item.children[index]);
             });
    default: return false;
  }
}

void check_list_default(const Field& field, Diagnostics& diagnostics) {
  const Attribute& given = field.attributes.at("default");
  try {
    const Node list = expression::parse(given.value);
    if (list.op != Op::list)
      diagnostics.error(given.value_at, "'default' takes a list, as in \"[1, 2]\"");
    for (const Node& item : list.children) {
      if (!is_literal_of(field, item))
        diagnostics.error(given.location_of(item.offset), "this is no constant of the list's type");
    }
  } catch (const expression::SyntaxError& error) {
    diagnostics.error(given.location_of(error.offset()), error.what());
  }
}

// A list stands for a shape, and optstate.Any for a dtype or anything else.
void check_let(const Field& let, const Node& node, ExpressionTypes& types) {
  if (let.container != Container::none) return types.require_pattern(node, Type::shape);
  if (let.type == FieldType::dtype) return types.require_pattern(node, Type::dtype);
  if (let.is_scalar()) return types.require(node, item_type_of(let));
  types.require_pattern(node, Type::unknown);
}

void check_default(const Field& field, const Node& check, Location at, Diagnostics& diagnostics) {
  const bool is_number = field.type == FieldType::integer || field.type == FieldType::real;
  if (!is_number || !field.is_scalar() || field.fallback.empty()) return;
  const Node value = expression::parse(field.fallback);
  if ((value.op == Op::integer || value.op == Op::real) && refutes(field.name, value, check)) {
    diagnostics.error(at, fmt::format("the default, {}, fails this check", field.fallback));
  }
}

void check_attribute(std::string_view name, const Attribute& attribute, Surroundings in,
                     Diagnostics& diagnostics) {
  const Field& field = *in.field;
  const Location at = attribute.value_at;
  Node node;
  try {
    node = expression::parse(attribute.value);
  } catch (const expression::SyntaxError& error) {
    diagnostics.error(attribute.location_of(error.offset()), error.what());
    return;
  }
  in.sees_all_siblings = name == "check" || name == "let";
  in.sees_deprecated = name == "let" || (name == "init" && field.has("backfill"));
  in.lists += name == "let" || is_per_item(field, name) ? 1 : 0;
  ExpressionTypes types(in, attribute, diagnostics);
  if (name == "shape" || name == "dtype") {
    types.require_pattern(node, name == "shape" ? Type::shape : Type::dtype);
  } else if (name == "let") {
    check_let(field, node, types);
  } else if (name == "init") {
    check_init(field, node, at, in, types, diagnostics);
  } else {
    types.require(node, name == "length" ? Type::integer : Type::boolean);
  }
  if (name == "check") check_default(field, node, at, diagnostics);
}

void check_table(const Table* table, Surroundings in, Diagnostics& diagnostics) {
  if (table == nullptr) return;
  in.table = table;
  for (const Field& let : table->lets) {
    in.field = &let;
    check_attribute("let", let.attributes.at("let"), in, diagnostics);
  }
  for (const Field& field : table->fields) {
    in.field = &field;
    for (const auto& [name, attribute] : field.attributes) {
      if (find_attribute(name)->takes == Takes::expression) {
        check_attribute(name, attribute, in, diagnostics);
      }
    }
    if (diagnostics.empty()) check_none_guards(*in.optimizer, *table, field, diagnostics);
    if (field.type == FieldType::tensor && !in.sees_param &&
        (!field.has("shape") || !field.has("dtype"))) {
      diagnostics.error(field.at, "outside per-parameter state a tensor needs 'shape' and 'dtype'");
    }
    if (field.has("hint") && table != in.optimizer->group) {
      diagnostics.error(field.attributes.at("hint").name_at, "'hint' belongs on a group's option");
    }
    if (field.has("setting") && table != in.optimizer->global)
      diagnostics.error(field.attributes.at("setting").name_at,
                        "'setting' belongs on a field of 'global'");
    if (field.has("initialize") && !in.sees_param)
      diagnostics.error(field.attributes.at("initialize").name_at,
                        "'initialize' belongs on per-parameter state");
    if (field.has("default") && field.container == Container::list)
      check_list_default(field, diagnostics);
    Surroundings inner = in;
    inner.lists += field.container == Container::list ? 1 : 0;
    check_table(field.table, inner, diagnostics);
  }
}

}  // namespace

void check_expressions(const Optimizer& optimizer, Diagnostics& diagnostics) {
  check_table(optimizer.global, {.optimizer = &optimizer, .sees_group = true}, diagnostics);
  check_table(optimizer.group, {.optimizer = &optimizer, .sees_global = true}, diagnostics);
  Surroundings of_param{
      .optimizer = &optimizer, .sees_global = true, .sees_group = true, .sees_param = true};
  check_table(optimizer.state, of_param, diagnostics);
  if (!optimizer.has("check")) return;
  const Table no_table;
  const Field no_field;
  of_param.table = &no_table;
  of_param.field = &no_field;
  check_attribute("check", optimizer.attributes.at("check"), of_param, diagnostics);
}

}  // namespace optstate::codegen
