// Operands are evaluated and converted from left to right, as generated code does it, so that both
// give the same reason where a rule has no value.
#include "schema/evaluator.hpp"

#include <algorithm>

#include "state/walk.hpp"

namespace optstate::detail {
namespace {

using expression::Names;
using expression::Node;
using expression::Op;
using rule::Operand;

std::size_t slot_named(const Names::List& names, std::string_view name) {
  return static_cast<std::size_t>(std::ranges::find(names, name) - names.begin());
}

// About what it costs to copy.
std::int64_t weight_of(const Value& value) {
  std::int64_t weight = 1;
  if (const auto* text = value.get_if<std::string>()) return weight + (std::ssize(*text) / 64);
  if (const auto* bytes = value.get_if<Bytes>()) return weight + (std::ssize(bytes->data) / 64);
  if (const std::vector<Value>* items = items_of(value)) {
    for (const Value& item : *items) weight += weight_of(item);
  } else if (const auto* entries = value.get_if<Map>()) {
    for (const auto& entry : *entries) weight += weight_of(entry.second);
  }
  return weight;
}

class Evaluator {
 public:
  Evaluator(const Program& program, const Scope& scope) : program_(program), scope_(scope) {}

  Operand value(const Node& node) const {
    spend(1);
    const auto holds = [&](std::size_t i) { return rule::truth(child(node, i)); };
    switch (node.op) {
      case Op::none: return {};
      case Op::boolean: return node.integer != 0;
      case Op::integer: return node.integer;
      case Op::real: return node.real;
      case Op::string: return std::string_view(node.text);
      case Op::name: return name(node.text);
      case Op::attribute: return attribute(node);
      case Op::call: return call(node);
      case Op::method:
      case Op::is_in: return text_test(node);
      case Op::index:
      case Op::slice: return subscript(node);
      case Op::list: return list(node);
      case Op::negate: return rule::negate(child(node, 0));
      case Op::logical_not: return !holds(0);
      case Op::logical_and: return holds(0) && holds(1);
      case Op::logical_or: return holds(0) || holds(1);
      case Op::conditional: return child(node, holds(1) ? 0 : 2);
      case Op::equal:
      case Op::not_equal: {
        const Operand left = child(node, 0);
        return rule::equal(left, child(node, 1)) == (node.op == Op::equal);
      }
      default: return on_numbers(node);
    }
  }

  template <class Allowed, class Convert>
  void add_allowed(const Node& node, Convert convert, Allowed& out) const {
    if (node.op == Op::alternatives) {
      for (const Node& alternative : node.children) add_allowed(alternative, convert, out);
    } else if (node.op == Op::conditional) {
      add_allowed(node.children[rule::truth(child(node, 1)) ? 0 : 2], convert, out);
    } else if (node.op == Op::wildcard) {
      out.emplace_back();
    } else {
      out.emplace_back(convert(value(node)));
    }
  }

  at::Tensor tensor(const Node& node) const {
    const bool is_tensor = is_tensor_valued(node, program_.names);
    if (is_tensor && node.op == Op::name && !program_.names.hides(node.text))
      return node.text == "eye" ? scope_.made->eye() : scope_.made->param();
    if (!is_tensor || node.op == Op::name || node.op == Op::index) return rule::tensor(value(node));
    if (node.op == Op::conditional)
      return tensor(node.children[rule::truth(child(node, 1)) ? 0 : 2]);
    const at::Tensor a = tensor(node.children[0]);
    if (node.op == Op::negate) return a.neg();
    if (node.children.size() == 1) return node.text == "abs" ? a.abs() : a.sqrt();
    const at::Tensor b = tensor(node.children[1]);
    switch (node.op) {
      case Op::add: return a.add(b);
      case Op::subtract: return a.sub(b);
      case Op::multiply: return a.mul(b);
      case Op::divide: return a.div(b);
      case Op::power: return a.pow(b);
      default: return node.text == "min" ? a.minimum(b) : a.maximum(b);
    }
  }

 private:
  // Only optstatec checks types, and a binding's requirement never passes through it.
  Operand child(const Node& node, std::size_t i) const {
    if (i >= node.children.size()) throw rule::Undefined("a part of it has no value");
    return value(node.children[i]);
  }

  void spend(std::int64_t work) const {
    if (!program_.budget) return;
    *program_.budget -= work;
    if (*program_.budget < 0) throw rule::Undefined("the schema's rules take too long");
  }

  Operand copied(Value value) const {
    if (program_.budget) spend(weight_of(value));
    return Operand(std::move(value));
  }

  Operand field(const Seen* table, std::size_t slot) const {
    const bool is_declared = table != nullptr && slot < table->record().size();
    return copied(is_declared ? table->record()[slot].value_or(Value()) : Value());
  }

  Operand name(const std::string& name) const {
    const Names& names = program_.names;
    if (const std::size_t slot = slot_named(names.self, name); slot < names.self.size())
      return field(scope_.self, slot);
    if (const std::size_t slot = slot_named(names.constants, name); slot < names.constants.size())
      return copied(program_.constants[slot]);
    if (const Seen* table = name == "group" ? scope_.group : scope_.global;
        name == "group" || name == "global")
      return copied(table == nullptr ? Map() : Record(table->record()).by_name());
    if (name == "param" && scope_.param != nullptr) return *scope_.param;
    if (name == "params") return scope_.params;
    if (name == "index") return scope_.index;
    const std::optional<at::ScalarType> dtype = find_dtype(name);
    if (!dtype) throw rule::Undefined("'" + name + "' is unknown here");
    return *dtype;
  }

  Operand attribute(const Node& node) const {
    if (const Node& subject = node.children[0];
        subject.op == Op::name && !program_.names.hides(subject.text)) {
      if (subject.text == "outer") return scope_.outer;
      if (subject.text == "param" && node.text == "name") return copied(*scope_.name);
      if (subject.text == "group")
        return field(scope_.group, slot_named(program_.names.group, node.text));
      if (subject.text == "global")
        return field(scope_.global, slot_named(program_.names.global, node.text));
    }
    return rule::attribute(child(node, 0), node.text);
  }

  Operand on_numbers(const Node& node) const {
    const Operand a = rule::known(child(node, 0));
    const Operand b = rule::known(child(node, 1));
    switch (node.op) {
      case Op::add: return rule::add(a, b);
      case Op::subtract: return rule::subtract(a, b);
      case Op::multiply: return rule::multiply(a, b);
      case Op::divide: return rule::divide(a, b);
      case Op::floor_divide: return rule::floor_divide(a, b);
      case Op::modulo: return rule::modulo(a, b);
      case Op::power: return rule::power(a, b);
      case Op::less: return std::is_lt(rule::compare(a, b));
      case Op::less_equal: return std::is_lteq(rule::compare(a, b));
      case Op::greater: return std::is_gt(rule::compare(a, b));
      case Op::greater_equal: return std::is_gteq(rule::compare(a, b));
      default: throw rule::Undefined("a part of it has no value");
    }
  }

  bool text_test(const Node& node) const {
    const Operand a = child(node, 0);
    const Operand b = rule::known(child(node, 1));
    if (node.op == Op::is_in) return rule::is_in(a, b);
    return node.text == "startswith" ? rule::startswith(a, b) : rule::endswith(a, b);
  }

  Operand call(const Node& node) const {
    const std::string& function = node.text;
    Operand result = rule::known(child(node, 0));
    if (function == "real") return c10::toRealValueType(rule::as_dtype(result));
    if (function == "len") return rule::len(result);
    if (function == "abs") return rule::abs(result);
    if (function == "sqrt") return rule::sqrt(result);
    if (function == "prod") return rule::prod(rule::as_shape(result));
    if (function == "ceil") return rule::ceil(result);
    if (function == "floor") return rule::floor(result);
    if (function == "round") return rule::round(result);
    if (function == "int") return rule::truncate(result);
    if (function == "log2") return rule::log2(result);
    if (function == "sum") return rule::sum(rule::as_shape(result));
    if (function == "argmax") return rule::argmax(rule::as_shape(result));
    if (function == "merged") {
      const rule::Shape shape = rule::as_shape(result);
      return rule::merged(shape, rule::as_integer(child(node, 1)));
    }
    if (function != "min" && function != "max")
      throw rule::Undefined("'" + function + "' is unknown here");
    if (node.children.size() == 1)
      return (function == "min" ? rule::min_of : rule::max_of)(rule::as_shape(result));
    for (std::size_t i = 1; i < node.children.size(); ++i) {
      const Operand next = rule::known(child(node, i));
      result = function == "min" ? rule::min(result, next) : rule::max(result, next);
    }
    return result;
  }

  Operand subscript(const Node& node) const {
    const Operand subject = rule::known(child(node, 0));
    if (node.op == Op::index) return rule::element(subject, rule::as_integer(child(node, 1)));
    const rule::Shape shape = rule::as_shape(subject);
    const auto bound = [&](std::size_t i) -> std::optional<rule::Integer> {
      if (node.children[i].op == Op::omitted) return std::nullopt;
      return rule::as_integer(child(node, i));
    };
    const std::optional<rule::Integer> begin = bound(1);
    return rule::slice(shape, begin, bound(2));
  }

  Operand list(const Node& node) const {
    rule::Shape shape;
    for (const Node& item : node.children) {
      if (item.op == Op::splat) {
        shape.append(rule::as_shape(child(item, 0)));
      } else if (item.op == Op::wildcard) {
        shape.push_back(rule::kAnySize);
      } else {
        shape.append(rule::Sizes(rule::as_integer(value(item))).sizes);
      }
    }
    return shape;
  }

  const Program& program_;
  const Scope& scope_;
};

}  // namespace

Answer answer_of(const Program& program, Attribute attribute, const Scope& scope) {
  const Evaluator evaluator(program, scope);
  const auto allowed = [&](auto all, auto convert) {
    evaluator.add_allowed(program.tree, convert, all);
    return all;
  };
  switch (attribute) {
    case Attribute::shape: return allowed(rule::Shapes(), rule::as_shape);
    case Attribute::dtype: return allowed(rule::Dtypes(), rule::as_dtype);
    case Attribute::init:
      return scope.made ? Value(evaluator.tensor(program.tree))
                        : rule::as_scalar(evaluator.value(program.tree));
    case Attribute::length: return Value(rule::as_integer(evaluator.value(program.tree)));
    default: return Value(rule::truth(evaluator.value(program.tree)));
  }
}

}  // namespace optstate::detail
