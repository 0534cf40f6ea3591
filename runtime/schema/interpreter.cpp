#include "schema/interpreter.hpp"

#include "schema/evaluator.hpp"

namespace optstate::detail {
namespace {

using expression::Names;
using expression::Node;

Names::List names_in(std::span<const FieldSpec> fields) {
  Names::List names;
  for (const FieldSpec& field : fields) names.push_back(field.name);
  return names;
}

Value constant_of(const Node& node) {
  // A name such as `param.name` has nothing to stand for here.
  if (reads_of(node, {}).name) throw rule::Undefined("a default is no constant");
  return std::get<Value>(answer_of({node}, Attribute::init, {}));
}

Value item_constant(const FieldSpec& field, const Node& node) {
  if (field.type == FieldType::real && node.op == expression::Op::integer) return node.real;
  if (field.table == nullptr) return constant_of(node);
  Map parts;
  for (const FieldSpec& part : field.table->fields) {
    const std::vector<expression::WireStep> path = expression::parse_wire_name(part.wire).path;
    const std::size_t index = path.empty() ? -1 : path[0].index.value_or(-1);
    if (index >= node.children.size()) throw rule::Undefined("a default lacks an item");
    parts.insert(part.name, item_constant(part, node.children[index]));
  }
  return parts;
}

}  // namespace

Formula Interpreter::formula(const TableSpec& table, std::string_view text, Attribute attribute,
                             bool fills_tensor) const {
  const auto fields_of = [](const TableSpec* spec) {
    return spec ? names_in(spec->fields) : Names::List();
  };
  const auto program =
      std::make_shared<Program>(Program{expression::parse(text),
                                        {names_in(table.fields), names_in(schema_.constants),
                                         fields_of(schema_.group), fields_of(schema_.global)}});
  const Names::List all_constants = std::exchange(program->names.constants, {});
  for (std::size_t i = 0; i < all_constants.size(); ++i) {
    if (text.find(all_constants[i]) == std::string_view::npos) continue;
    program->names.constants.push_back(all_constants[i]);
    program->constants.push_back(constant_of(expression::parse(schema_.constants[i].fallback)));
  }
  program->budget = budget_;
  for (const FieldSpec& field : table.fields) {
    if (field.type == FieldType::tensor) program->names.tensors.push_back(field.name);
  }
  Reads reads = reads_of(program->tree, program->names);
  reads.data = fills_tensor && is_tensor_valued(program->tree, program->names);
  return {std::move(reads), [program, attribute](const Scope& scope) {
            return answer_of(*program, attribute, scope);
          }};
}

Formula Interpreter::formula(const TableSpec& table, std::size_t slot, Attribute attribute) const {
  const FieldSpec& field = table.fields[slot];
  const bool fills_tensor = attribute == Attribute::init && field.type == FieldType::tensor;
  return formula(table, text_of(field, attribute), attribute, fills_tensor);
}

Value Interpreter::fallback(const TableSpec& table, std::size_t slot) const {
  const FieldSpec& field = table.fields[slot];
  const Node value = expression::parse(field.fallback);
  if (field.container == Container::none) return constant_of(value);
  List items;
  for (const Node& item : value.children) items.push_back(item_constant(field, item));
  return items;
}

}  // namespace optstate::detail
