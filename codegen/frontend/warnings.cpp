#include "frontend/warnings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "expression/expression.hpp"

namespace optstate::codegen {
namespace {

using expression::Node;
using expression::Op;
using Names = std::set<std::string>;

// `rank` or `group.rank`; empty for anything else.
std::string dotted(const Node& node) {
  if (node.op == Op::name) return node.text;
  const bool is_member = node.op == Op::attribute && node.children[0].op == Op::name;
  return is_member ? node.children[0].text + "." + node.text : "";
}

// `known`, and the names that cannot be None once `test` has come out as `outcome`.
Names after(const Node& test, bool outcome, Names known) {
  if (test.op == Op::logical_not) return after(test.children[0], !outcome, std::move(known));
  if (test.op == (outcome ? Op::logical_and : Op::logical_or))
    return after(test.children[1], outcome, after(test.children[0], outcome, std::move(known)));
  if (test.op == Op::logical_and || test.op == Op::logical_or) {
    const Names first = after(test.children[0], outcome, known);
    for (const std::string& name :
         after(test.children[1], outcome, after(test.children[0], !outcome, known))) {
      if (first.contains(name)) known.insert(name);
    }
    return known;
  }
  if (!expression::is_comparison(test.op) && outcome) known.insert(dotted(test));
  for (std::size_t side = 0; side < 2 && expression::is_comparison(test.op); ++side) {
    const bool is_ordered = test.op != Op::equal && test.op != Op::not_equal;
    const bool are_equal = outcome == (test.op == Op::equal);
    if (is_ordered || are_equal != (test.children[1 - side].op == Op::none))
      known.insert(dotted(test.children[side]));
  }
  return known;
}

struct GuardCheck {
  // `takes_none` says that the node's parent only tests it.
  void visit(const Node& node, const Names& known, bool takes_none) const {
    const std::string name = dotted(node);
    if (nullable.contains(name) && !known.contains(name) && !takes_none) report(node, name);
    if (node.op == Op::conditional) {
      visit(node.children[1], known, true);
      visit(node.children[0], after(node.children[1], true, known), takes_none);
      visit(node.children[2], after(node.children[1], false, known), takes_none);
    } else if (node.op == Op::logical_and || node.op == Op::logical_or) {
      visit(node.children[0], known, true);
      visit(node.children[1], after(node.children[0], node.op == Op::logical_and, known), true);
    } else {
      for (const Node& child : node.children)
        visit(child, known,
              node.op == Op::equal || node.op == Op::not_equal || node.op == Op::logical_not);
    }
  }

  void report(const Node& node, const std::string& name) const {
    const std::string message = fmt::format(fmt::runtime(format), name);
    const Location at = rule.location_of(node.offset);
    is_error ? diagnostics.error(at, message) : diagnostics.warning(at, message);
  }

  const Names& nullable;
  const Attribute& rule;
  bool is_error;
  Diagnostics& diagnostics;
  const char* format =
      "'{0}' may be None here; test it first, in this rule or in 'when': {0} is not None";
};

Names layout_of(const Table* table) {
  Names lines;
  for (std::size_t i = 0; table != nullptr && i < table->fields.size(); ++i) {
    const Field& field = table->fields[i];
    std::string line = fmt::format(
        "{} {} {} {} {}", field.has("wire") ? field.text("wire") : field.name,
        static_cast<int>(field.type), field.text("when"), field.text("shape"), field.text("dtype"));
    std::erase(line, ' ');
    lines.insert(line);
  }
  return lines;
}

}  // namespace

void check_none_guards(const Optimizer& optimizer, const Table& table, const Field& field,
                       Diagnostics& diagnostics) {
  Names nullable;
  for (const auto& [prefix, scope] :
       {std::pair("", &table), {"group.", optimizer.group}, {"global.", optimizer.global}}) {
    for (std::size_t i = 0; scope != nullptr && i < scope->fields.size(); ++i) {
      if (scope->fields[i].nullable) nullable.insert(prefix + scope->fields[i].name);
    }
  }
  Names known;
  for (const std::string name : {"when", "length", "item_when", "shape", "dtype"}) {
    if (!field.has(name)) continue;
    const Attribute& rule = field.attributes.at(name);
    const Node tree = expression::parse(rule.value);
    GuardCheck{nullable, rule, name == "shape", diagnostics}.visit(tree, known,
                                                                   name.ends_with("when"));
    if (name.ends_with("when")) known = after(tree, true, known);
  }
  if (!field.has("init")) return;
  Names deprecated;
  for (const Field& other : table.fields) {
    if (other.has("deprecated")) deprecated.insert(other.name);
  }
  const Attribute& init = field.attributes.at("init");
  GuardCheck{deprecated, init, true, diagnostics,
             "'{0}' is deprecated, so new state lacks it; write: ... if {0} is not None else ..."}
      .visit(expression::parse(init.value), {}, false);
}

void warn_if_unlike(const Optimizer& optimizer, const Optimizer& shipped,
                    Diagnostics& diagnostics) {
  if (layout_of(optimizer.state) == layout_of(shipped.state)) return;
  diagnostics.warning(
      optimizer.attributes.at("optimizer").value_at,
      fmt::format("'{}' is a shipped kind whose state has another layout, and other "
                  "programs will take the one for the other; choose a kind of your own",
                  optimizer.kind()));
}

}  // namespace optstate::codegen
