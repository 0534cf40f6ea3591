#include "emit/expression.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "emit/cpp_names.hpp"
#include "emit/operators.hpp"

namespace optstate::codegen {
namespace {

using expression::Node;
using expression::Op;

Code logic(const Node& node, Code a, const Code& b) {
  if (node.children[0].op == node.op) a.is_compound = false;
  return composed(Kind::boolean, node.op == Op::logical_and ? "{} && {}" : "{} || {}", {a, b});
}

Code scope_code(const char* variable, const Table* table) {
  if (table == nullptr || table->fields.empty()) return {"rule::operand(Map())", Kind::operand};
  return {.text = variable, .kind = Kind::table, .table = table};
}

}  // namespace

Code ExpressionEmitter::name(const std::string& text) const {
  if (const Field* field = table_.find(text))
    return member_code(*field, "self." + member_name(*field, table_.fields));
  for (const Field& constant : optimizer_.constants) {
    if (constant.name == text)
      return member_code(constant, "Constants::" + member_name(constant, optimizer_.constants));
  }
  if (text == "group") return scope_code("group", optimizer_.group);
  if (text == "global") return scope_code("global", optimizer_.global);
  if (text == "param") return {text, Kind::param};
  if (text == "params") return {text, Kind::params};
  if (text == "outer") return {text, Kind::outer};
  if (text == "index") return {text, Kind::integer};
  return {"rule::" + identifier(text), Kind::dtype};
}

Code ExpressionEmitter::attribute(const Node& node) const {
  const Code found = emit(node.children[0]);
  if (found.kind == Kind::operand)
    return composed(Kind::operand, "rule::attribute({}, " + string_literal(node.text) + ")",
                    {found}, kNone | kWrongType);
  if (found.kind == Kind::outer) return {"outer", Kind::integer};
  if (found.kind == Kind::param && node.text == "name") return {"name", Kind::string};
  const Code subject = known(found);
  if (subject.kind == Kind::table) {
    const Field& field = *subject.table->find(node.text);
    Code member =
        member_code(field, subject.text + "." + member_name(field, subject.table->fields));
    member.faults |= subject.faults;
    member.depth += subject.depth;
    return member;
  }
  const bool is_tensor = subject.kind == Kind::tensor;
  if (node.text == "shape")
    return composed(Kind::shape, is_tensor ? "{}.sizes()" : "{}.shape", {subject});
  if (node.text == "is_sparse") return composed(Kind::boolean, "{}.is_sparse()", {subject});
  if (node.text == "dtype")
    return composed(Kind::dtype, is_tensor ? "{}.scalar_type()" : "{}.dtype", {subject});
  const std::string member = is_tensor && node.text == "ndim" ? "dim" : node.text;
  return composed(Kind::integer, "{}." + member + (subject.kind == Kind::params ? "" : "()"),
                  {subject});
}

Code ExpressionEmitter::call(const Node& node) const {
  const std::string& function = node.text;
  Code result = known(emit(node.children[0]));
  if (function == "real")
    return composed(Kind::dtype, "c10::toRealValueType({})", {converted(result, Kind::dtype)});
  if (function == "len") {
    const bool is_sized = result.kind == Kind::shape || result.kind == Kind::container;
    return is_sized ? composed(Kind::integer, "std::ssize({})", {result})
                    : composed(Kind::integer, "rule::len({})", {result}, kWrongType);
  }
  if (function == "merged") {
    const Code limit = converted(emit(node.children[1]), Kind::integer);
    return in_order(Kind::shape, "rule::merged({}, {})", {converted(result, Kind::shape), limit},
                    kOverflow);
  }
  if (function == "sum" || function == "argmax")
    return composed(Kind::integer, "rule::" + function + "({})", {converted(result, Kind::shape)},
                    kOverflow | kRange);
  if (function == "int") return arithmetic("truncate", {result}, kOverflow, Kind::integer);
  if (function == "sqrt" || function == "log2")
    return arithmetic(function, {result}, kDomain, Kind::real);
  const bool is_extreme = function == "min" || function == "max";
  if (function == "prod" || (is_extreme && node.children.size() == 1)) {
    return composed(Kind::integer, "rule::" + function + (is_extreme ? "_of({})" : "({})"),
                    {converted(result, Kind::shape)}, is_extreme ? kRange : kOverflow);
  }
  if (function == "abs") return arithmetic(function, {result}, kOverflow);
  if (function == "ceil" || function == "floor" || function == "round")
    return arithmetic(function, {result}, kOverflow, Kind::integer);
  for (std::size_t i = 1; i < node.children.size(); ++i)
    result = shallow(arithmetic(function, {result, known(emit(node.children[i]))}, 0));
  return result;
}

Code ExpressionEmitter::text_test(const Node& node) const {
  const Code a = emit(node.children[0]);
  const Code b = known(emit(node.children[1]));
  const std::string format = "rule::" + (node.op == Op::is_in ? "is_in" : node.text) + "({}, {})";
  if (a.kind == Kind::string && !a.maybe && b.kind == Kind::string)
    return in_order(Kind::boolean, format, {a, b});
  return in_order(Kind::boolean, format, {dynamic(a), dynamic(b)}, kNone | kWrongType);
}

Code ExpressionEmitter::list_item(const Code& list, const Code& index) const {
  Field& item = items_.emplace_back();
  item.type = list.list->type;
  item.table = list.list->table;
  item.choices = list.list->choices;
  item.nullable = list.list->has("null_items");
  const Code path = composed(list.kind, "rule::Items({})[{}]", {list, index}, kRange);
  Code member = member_code(item, path.text);
  member.faults |= path.faults;
  member.depth += path.depth;
  return member;
}

Code ExpressionEmitter::subscript(const Node& node) const {
  const Code subject = known(emit(node.children[0]));
  if (node.op == Op::index && subject.kind != Kind::shape) {
    const Code index = converted(emit(node.children[1]), Kind::integer);
    if (subject.kind == Kind::container) return list_item(subject, index);
    return in_order(Kind::operand, "rule::element({}, {})", {subject, index}, kRange | kWrongType);
  }
  Operands operands = {converted(subject, Kind::shape)};
  for (const Node& bound : std::span(node.children).subspan(1))
    operands.push_back(bound.op == Op::omitted ? Code{"std::nullopt", Kind::integer}
                                               : converted(emit(bound), Kind::integer));
  if (node.op == Op::index) return in_order(Kind::integer, "rule::item({}, {})", operands, kRange);
  return in_order(Kind::shape, "rule::slice({}, {}, {})", operands);
}

Code ExpressionEmitter::list(const Node& node) const {
  Operands items;
  for (const Node& item : node.children) {
    if (item.op == Op::splat) {
      items.push_back(converted(emit(item.children[0]), Kind::shape));
    } else {
      items.push_back(item.op == Op::wildcard ? Code{"rule::AnySize()", Kind::integer}
                                              : converted(emit(item), Kind::integer));
    }
  }
  const std::vector<std::string_view> slots(items.size(), "{}");
  return composed(Kind::shape, fmt::format("rule::shape({{{{{}}}}})", fmt::join(slots, ", ")),
                  items,
                  std::ranges::all_of(
                      node.children,
                      [](const Node& item) { return item.op == Op::integer && item.integer >= 0; })
                      ? 0
                      : kNegative);
}

Code ExpressionEmitter::conditional(const Node& node) const {
  Operands operands = {truth(emit(node.children[1])), emit(node.children[0]),
                       emit(node.children[2])};
  const std::span<Code> branches = std::span(operands).subspan(1);
  const bool is_plain = branches[0].kind == branches[1].kind && branches[0].kind < Kind::operand &&
                        !branches[0].maybe && !branches[1].maybe;
  const Kind kind = is_plain ? branches[0].kind : Kind::operand;
  for (Code& branch : branches) {
    if (kind == Kind::shape) branch = composed(kind, "rule::Shape({})", {branch});
    if (kind == Kind::operand) branch = dynamic(branch);
  }
  return composed(kind, "{} ? {} : {}", operands);
}

Code ExpressionEmitter::unspilled(const Node& node) const {
  const auto child = [&](std::size_t i) { return emit(node.children[i]); };
  switch (node.op) {
    case Op::none: return {"rule::Operand()", Kind::none};
    case Op::boolean: return {node.integer != 0 ? "true" : "false", Kind::boolean};
    case Op::integer: return {std::to_string(node.integer), Kind::integer};
    case Op::real: return {real_literal(node.real), Kind::real};
    case Op::string: return {"std::string_view(" + string_literal(node.text) + ")", Kind::string};
    case Op::name: return name(node.text);
    case Op::attribute: return attribute(node);
    case Op::call: return call(node);
    case Op::method:
    case Op::is_in: return text_test(node);
    case Op::index:
    case Op::slice: return subscript(node);
    case Op::list: return list(node);
    case Op::conditional: return conditional(node);
    case Op::negate: return arithmetic("negate", {known(child(0))}, kOverflow);
    case Op::logical_not: return composed(Kind::boolean, "!{}", {truth(child(0))});
    default: break;
  }
  const Code a = child(0);
  const Code b = child(1);
  if (node.op == Op::logical_and || node.op == Op::logical_or)
    return logic(node, truth(a), truth(b));
  if (node.op == Op::equal || node.op == Op::not_equal) return equality(a, b, node.op == Op::equal);
  return binary(node.op, known(a), known(b));
}

Code ExpressionEmitter::shallow(Code code) const {
  constexpr int kDeepest = 24;
  if (code.depth < kDeepest || code.maybe || code.kind > Kind::operand) return code;
  return {spill_(code), code.kind, code.faults};
}

Code ExpressionEmitter::emit(const Node& node) const {
  const std::optional<Code> let = call_let_(node);
  return let ? *let : shallow(unspilled(node));
}

Code ExpressionEmitter::allowed(const Node& node, Kind kind) const {
  if (node.op == Op::conditional) {
    Operands operands = {truth(emit(node.children[1])), allowed(node.children[0], kind),
                         allowed(node.children[2], kind)};
    operands[2].is_compound = false;
    return composed(kind, "{} ? {} : {}", operands);
  }
  const std::string type = kind == Kind::shape ? "rule::Shapes" : "rule::Dtypes";
  const std::span<const Node> choices =
      node.op == Op::alternatives ? node.children : std::span(&node, 1);
  const bool is_nested = std::ranges::any_of(choices, [](const Node& choice) {
    return choice.op == Op::conditional || choice.op == Op::alternatives;
  });
  std::vector<std::string> items;
  for (const Node& choice : choices) {
    if (is_nested || choice.op == Op::wildcard) {
      items.push_back(is_nested ? allowed(choice, kind).text : "std::nullopt");
      continue;
    }
    const std::string one = converted(emit(choice), kind).text;
    items.push_back(kind == Kind::shape && choice.op != Op::list ? "rule::Shape(" + one + ")"
                                                                 : one);
  }
  if (is_nested)
    return {fmt::format("rule::either<{}>({{{}}})", type, fmt::join(items, ", ")), kind};
  return {fmt::format("{}{{{}}}", type, fmt::join(items, ", ")), kind};
}

std::string ExpressionEmitter::tensor(const Node& node) const {
  const bool is_leaf = node.op == Op::name || node.op == Op::index;
  if (node.op == Op::name && is_tensor_valued(node, names_) && !names_.hides(node.text))
    return "made." + node.text + "()";
  if (is_leaf || !is_tensor_valued(node, names_)) {
    const Code code = emit(node);
    return "rule::tensor(" + (code.kind <= Kind::real && !code.maybe ? code : dynamic(code)).text +
           ")";
  }
  const std::string first = tensor(node.children[0]);
  if (node.op == Op::conditional)
    return fmt::format("({} ? {} : {})", truth(emit(node.children[1])).grouped(), first,
                       tensor(node.children[2]));
  const std::map<Op, std::string> methods = {
      {Op::negate, "neg"},
      {Op::add, "add"},
      {Op::subtract, "sub"},
      {Op::multiply, "mul"},
      {Op::divide, "div"},
      {Op::power, "pow"},
      {Op::call, node.children.size() == 1 ? node.text : node.text + "imum"}};
  return fmt::format("{}.{}({})", first, methods.at(node.op),
                     node.children.size() == 1 ? "" : tensor(node.children[1]));
}

}  // namespace optstate::codegen
