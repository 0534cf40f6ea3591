#include "frontend/expression_types.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

namespace optstate::codegen {
namespace {

using expression::Node;
using expression::Op;
using Typed = ExpressionTypes::Typed;

Typed item_of(const Field& field) { return {item_type_of(field), field.table, field.choices}; }

Typed type_of(const Field& field) {
  if (field.container == Container::none) return item_of(field);
  return {.type = Type::container, .list = &field};
}

using Members = std::vector<std::pair<std::string, Typed>>;

Members members_of(const std::vector<Field>& fields) {
  Members members;
  for (const Field& field : fields) {
    if (!field.has("deprecated")) members.emplace_back(field.name, type_of(field));
  }
  return members;
}

const Typed* find_member(const Members& members, const std::string& name) {
  const auto found = std::ranges::find(members, name, &Members::value_type::first);
  return found == members.end() ? nullptr : &found->second;
}

std::string suggest(const Members& members, const std::string& name) {
  std::vector<std::string> names;
  for (const auto& member : members) names.push_back(member.first);
  return did_you_mean(name, names);
}

}  // namespace

std::string_view describe(Type type) {
  switch (type) {
    case Type::unknown: return "a value";
    case Type::none: return "None";
    case Type::boolean: return "a bool";
    case Type::integer: return "an integer";
    case Type::real: return "a number";
    case Type::string: return "a string";
    case Type::shape: return "a shape";
    case Type::dtype: return "a dtype";
    case Type::tensor: return "a tensor";
    case Type::container: return "a list";
    case Type::table:
    case Type::outer:
    case Type::params: return "a table";
  }
  return {};
}

bool fits(Type found, Type wanted) {
  return found == wanted || found == Type::unknown || wanted == Type::unknown ||
         (found == Type::integer && wanted == Type::real);
}

Type item_type_of(const Field& field) {
  constexpr std::array kTypes = {Type::boolean, Type::integer, Type::real,
                                 Type::string,  Type::dtype,   Type::tensor,
                                 Type::table,   Type::unknown, Type::unknown};
  return kTypes.at(static_cast<std::size_t>(field.type));
}

Typed ExpressionTypes::fail(const Node& node, std::string_view message) {
  diagnostics_.error(rule_.location_of(node.offset), message);
  return {};
}

void ExpressionTypes::require(const Node& node, Type wanted) {
  const Typed typed = infer(node);
  const bool is_sizes = typed.list != nullptr && typed.list->type == FieldType::integer &&
                        typed.list->container == Container::list;
  if (const Type found = typed.type; !fits(found, wanted) && !(is_sizes && wanted == Type::shape)) {
    const bool could_round = wanted == Type::integer && found == Type::real;
    const char* const cure = node.op == Op::divide ? "; write '//' to divide whole numbers"
                                                   : "; round it with floor() or ceil()";
    fail(node, fmt::format("expected {}, found {}{}", describe(wanted), describe(found),
                           could_round ? cure : ""));
  }
}

void ExpressionTypes::require_pattern(const Node& node, Type wanted) {
  if (node.op == Op::alternatives) {
    for (const Node& child : node.children) require_pattern(child, wanted);
  } else if (node.op == Op::conditional) {
    require_pattern(node.children[0], wanted);
    require(node.children[1], Type::boolean);
    require_pattern(node.children[2], wanted);
  } else if (node.op == Op::list && wanted == Type::shape) {
    dimensions(node, /*allow_wildcards=*/true);
  } else if (node.op == Op::multiply && node.children[0].op == Op::list && wanted == Type::shape) {
    dimensions(node.children[0], /*allow_wildcards=*/true);
    require(node.children[1], Type::integer);
  } else if (node.op != Op::wildcard) {
    require(node, wanted);
  }
}

void ExpressionTypes::require_fill(const Node& node) {
  if (!is_tensor_valued(node, names_for(*in_.optimizer, *in_.table)))
    return require(node, Type::real);
  if (node.op == Op::name || node.op == Op::index) {
    if (node.text != "eye" || in_.table->find("eye") != nullptr) require(node, Type::tensor);
    return;
  }
  if (node.op == Op::floor_divide || node.op == Op::modulo)
    fail(node, "tensors take only + - * / **, abs(), sqrt(), min() and max()");
  const std::size_t count = node.text == "min" || node.text == "max" ? 2 : 1;
  if (node.op == Op::call && node.children.size() != count)
    fail(node, fmt::format("of tensors, '{}' takes {}", node.text, count == 1 ? "one" : "two"));
  for (const Node& child : node.children) {
    const bool is_test = node.op == Op::conditional && &child == &node.children[1];
    is_test ? require(child, Type::boolean) : require_fill(child);
  }
}

void ExpressionTypes::dimensions(const Node& list, bool allow_wildcards) {
  for (const Node& item : list.children) {
    if (item.op == Op::splat) {
      require(item.children[0], Type::shape);
    } else if (item.op == Op::integer && item.integer < 0) {
      fail(item, "a size is never negative; write _ for any size");
    } else if (item.op != Op::wildcard || !allow_wildcards) {
      require(item, Type::integer);
    }
  }
}

Type ExpressionTypes::as_number(const Node& node, Type found) {
  if (fits(found, Type::real)) return found;
  return fail(node, fmt::format("expected a number, found {}", describe(found))).type;
}

Typed ExpressionTypes::name(const Node& node) {
  const Optimizer& optimizer = *in_.optimizer;
  Members visible = members_of(in_.table->fields);
  const Field* const sibling = in_.table->find(node.text);
  if (sibling != nullptr && sibling >= in_.field && !in_.sees_all_siblings) {
    return fail(node, fmt::format("'{}' must be declared above this field", node.text));
  }
  if (sibling != nullptr && sibling->has("deprecated")) {
    if (in_.sees_deprecated) return type_of(*sibling);
    return fail(
        node,
        fmt::format("'{}' is deprecated, so only the 'init' of a 'backfill' field can read it",
                    node.text));
  }
  for (auto& constant : members_of(optimizer.constants)) visible.push_back(std::move(constant));
  if (in_.sees_param) {
    visible.push_back({"param", {.type = Type::tensor, .is_param = true}});
    visible.push_back({"params", {Type::params}});
  }
  if (in_.sees_group) {
    visible.push_back({"group", {optimizer.group ? Type::table : Type::unknown, optimizer.group}});
  }
  if (in_.sees_global && optimizer.global != nullptr) {
    visible.push_back({"global", {Type::table, optimizer.global}});
  }
  if (in_.lists > 0) visible.push_back({"index", {Type::integer}});
  if (in_.lists > 1) visible.push_back({"outer", {Type::outer}});
  for (const std::string_view dtype : expression::kDtypeNames) {
    visible.push_back({std::string(dtype), {Type::dtype}});
  }
  if (const Typed* found = find_member(visible, node.text)) return *found;

  if (node.text == "group") return fail(node, "a group's own options are named without 'group.'");
  if (node.text == "eye") return fail(node, "'eye' is known only in a tensor's 'init'");
  if (node.text == "outer")
    return fail(node, "'outer.index' is known only in a list inside a list; write 'index'");
  if (node.text == "param" || node.text == "params") {
    return fail(node, fmt::format("'{}' is known only in per-parameter state", node.text));
  }
  const bool is_option = in_.sees_group && optimizer.group && optimizer.group->find(node.text);
  return fail(node, fmt::format("unknown name '{}'{}", node.text,
                                is_option ? "; did you mean 'group." + node.text + "'?"
                                          : suggest(visible, node.text)));
}

Typed ExpressionTypes::attribute(const Node& node) {
  const Typed subject = infer(node.children[0]);
  if (subject.type == Type::unknown) return {};
  Members members;
  if (subject.type == Type::table) {
    members = members_of(subject.table->fields);
  } else if (subject.type == Type::params) {
    members = {{"numel", {Type::integer}}, {"real_numel", {Type::integer}}};
  } else if (subject.type == Type::outer) {
    members = {{"index", {Type::integer}}};
  } else if (subject.type == Type::tensor) {
    members = {{"shape", {Type::shape}},
               {"ndim", {Type::integer}},
               {"numel", {Type::integer}},
               {"dtype", {Type::dtype}}};
    if (!subject.is_param) members.push_back({"is_sparse", {Type::boolean}});
    if (subject.is_param && node.children[0].op == Op::name)
      members.push_back({"name", {Type::string}});
  }
  if (const Typed* found = find_member(members, node.text)) return *found;
  const std::string_view owner = subject.table ? subject.table->name : describe(subject.type);
  return fail(node, fmt::format("{} has no '{}'{}", owner, node.text, suggest(members, node.text)));
}

Typed ExpressionTypes::subscript(const Node& node) {
  for (const Node& bound : std::span(node.children).subspan(1)) require(bound, Type::integer);
  const Typed subject = infer(node.children[0]);
  if (node.op == Op::index && subject.type == Type::unknown) return {};
  if (node.op == Op::index && subject.list != nullptr && subject.list->container == Container::list)
    return item_of(*subject.list);
  if (subject.type != Type::shape && subject.type != Type::unknown)
    require(node.children[0], Type::shape);
  return {node.op == Op::index ? Type::integer : Type::shape};
}

Typed ExpressionTypes::arithmetic(const Node& node) {
  Type result = node.op == Op::divide ? Type::real : Type::integer;
  for (const Node& child : node.children) {
    const Type operand = infer(child).type;
    const bool is_first = &child == node.children.data();
    if (operand == Type::shape && is_first && (node.op == Op::add || node.op == Op::multiply)) {
      require(node.children[1], node.op == Op::add ? Type::shape : Type::integer);
      return {Type::shape};
    }
    if (operand == Type::shape && node.op == Op::multiply && result != Type::real)
      return {Type::shape};
    if (as_number(child, operand) == Type::unknown) result = Type::unknown;
    if (operand == Type::real && result != Type::unknown) result = Type::real;
  }
  return {result};
}

Typed ExpressionTypes::comparison(const Node& node) {
  if (node.op != Op::equal && node.op != Op::not_equal) {
    for (const Node& child : node.children) require(child, Type::real);
    return {Type::boolean};
  }
  const Typed a = infer(node.children[0]);
  const Typed b = infer(node.children[1]);
  if (a.type == Type::none || b.type == Type::none) return {Type::boolean};
  if ((!fits(a.type, b.type) && !fits(b.type, a.type)) || a.type >= Type::tensor) {
    fail(node, fmt::format("cannot compare {} with {}", describe(a.type), describe(b.type)));
  }
  const Enum* const choices = a.choices != nullptr ? a.choices : b.choices;
  for (const Node& side : node.children) {
    if (choices != nullptr && side.op == Op::string &&
        std::ranges::count(choices->values, side.text) == 0) {
      fail(side, fmt::format("{} has no '{}'{}", choices->name, side.text,
                             did_you_mean(side.text, choices->values)));
    }
  }
  return {Type::boolean};
}

Typed ExpressionTypes::infer(const Node& node) {
  if (expression::is_comparison(node.op)) return comparison(node);
  switch (node.op) {
    case Op::none: return {Type::none};
    case Op::boolean: return {Type::boolean};
    case Op::omitted:
    case Op::integer: return {Type::integer};
    case Op::real: return {Type::real};
    case Op::string: return {Type::string};
    case Op::name: return name(node);
    case Op::attribute: return attribute(node);
    case Op::call: return call(node);
    case Op::method: return method(node);
    case Op::is_in: return membership(node);
    case Op::wildcard:
      return fail(node, "a wildcard can stand only for a dimension, shape or dtype");
    case Op::splat: return fail(node, "'*' can unpack a shape only inside [...]");
    case Op::alternatives: return fail(node, "'|' separates whole shapes or dtypes; write 'or'");
    case Op::list: dimensions(node, /*allow_wildcards=*/false); return {Type::shape};
    case Op::index:
    case Op::slice: return subscript(node);
    case Op::logical_not:
    case Op::logical_and:
    case Op::logical_or:
      for (const Node& child : node.children) require(child, Type::boolean);
      return {Type::boolean};
    case Op::conditional: {
      require(node.children[1], Type::boolean);
      const Typed a = infer(node.children[0]);
      const Typed b = infer(node.children[2]);
      if (a.type == b.type && a.list != b.list) return {Type::container};
      if (fits(b.type, a.type)) return a;
      if (fits(a.type, b.type)) return b;
      return fail(node, fmt::format("one branch is {} and the other {}", describe(a.type),
                                    describe(b.type)));
    }
    default: return arithmetic(node);
  }
}

}  // namespace optstate::codegen
