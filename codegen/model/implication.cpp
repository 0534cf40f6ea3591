#include "model/implication.hpp"

#include <algorithm>
#include <optional>

namespace optstate::codegen {
namespace {

using expression::Node;
using expression::Op;
using expression::same;

// `subject op limit`, with the constant on the right.
struct Bound {
  const Node* subject;
  Op op;
  double limit;

  bool admits(double x) const {
    switch (op) {
      case Op::less: return x < limit;
      case Op::less_equal: return x <= limit;
      case Op::greater: return x > limit;
      case Op::greater_equal: return x >= limit;
      case Op::equal: return x == limit;
      default: return x != limit;
    }
  }
  bool is_upper() const { return op == Op::less || op == Op::less_equal; }
  bool is_lower() const { return op == Op::greater || op == Op::greater_equal; }
};

Op mirrored(Op op) {
  switch (op) {
    case Op::less: return Op::greater;
    case Op::less_equal: return Op::greater_equal;
    case Op::greater: return Op::less;
    case Op::greater_equal: return Op::less_equal;
    default: return op;
  }
}

std::optional<Bound> bound_of(const Node& node) {
  if (!expression::is_comparison(node.op)) return std::nullopt;
  const auto is_constant = [](const Node& n) { return n.op == Op::integer || n.op == Op::real; };
  const Node& left = node.children[0];
  const Node& right = node.children[1];
  if (is_constant(right)) return Bound{&left, node.op, right.real};
  if (is_constant(left)) return Bound{&right, mirrored(node.op), left.real};
  return std::nullopt;
}

bool bound_implies(const Bound& a, const Bound& b) {
  if (!same(*a.subject, *b.subject)) return false;
  if (a.op == Op::equal) return b.admits(a.limit);
  if (b.op == Op::not_equal) return !a.admits(b.limit);
  const bool same_side = (a.is_upper() && b.is_upper()) || (a.is_lower() && b.is_lower());
  return same_side && (b.admits(a.limit) || (a.limit == b.limit && !a.admits(a.limit)));
}

}  // namespace

bool implies(const Node& premise, const Node& conclusion) {
  const auto follows = [&](const Node& part) { return implies(premise, part); };
  const auto suffices = [&](const Node& part) { return implies(part, conclusion); };
  if (same(premise, conclusion)) return true;
  if (conclusion.op == Op::boolean && conclusion.integer != 0) return true;
  if (conclusion.op == Op::logical_and) return std::ranges::all_of(conclusion.children, follows);
  if (premise.op == Op::logical_or) return std::ranges::all_of(premise.children, suffices);
  if (conclusion.op == Op::logical_or && std::ranges::any_of(conclusion.children, follows)) {
    return true;
  }
  if (premise.op == Op::logical_and) return std::ranges::any_of(premise.children, suffices);
  if (premise.op == Op::logical_not && conclusion.op == Op::logical_not) {
    return implies(conclusion.children[0], premise.children[0]);
  }
  const auto a = bound_of(premise);
  const auto b = bound_of(conclusion);
  return a && b && bound_implies(*a, *b);
}

bool refutes(const std::string& name, const Node& value, const Node& condition) {
  const auto refuted = [&](const Node& part) { return refutes(name, value, part); };
  if (condition.op == Op::logical_and) return std::ranges::any_of(condition.children, refuted);
  if (condition.op == Op::logical_or) return std::ranges::all_of(condition.children, refuted);
  const auto bound = bound_of(condition);
  return bound && bound->subject->op == Op::name && bound->subject->text == name &&
         !bound->admits(value.real);
}

bool covers(const Node& wide, const Node& narrow) {
  if (wide.op == Op::wildcard || same(wide, narrow)) return true;
  const bool same_test = wide.op == Op::conditional && narrow.op == Op::conditional &&
                         same(wide.children[1], narrow.children[1]);
  if (same_test) {
    return covers(wide.children[0], narrow.children[0]) &&
           covers(wide.children[2], narrow.children[2]);
  }
  if (narrow.op == Op::alternatives) {
    return covers(wide, narrow.children[0]) && covers(wide, narrow.children[1]);
  }
  if (wide.op == Op::alternatives &&
      (covers(wide.children[0], narrow) || covers(wide.children[1], narrow))) {
    return true;
  }
  if (narrow.op == Op::conditional) {
    return covers(wide, narrow.children[0]) && covers(wide, narrow.children[2]);
  }
  const auto covers_dimension = [](const Node& w, const Node& n) {
    return same(w, n) || (w.op == Op::wildcard && n.op != Op::splat);
  };
  return wide.op == Op::list && narrow.op == Op::list &&
         std::ranges::equal(wide.children, narrow.children, covers_dimension);
}

}  // namespace optstate::codegen
