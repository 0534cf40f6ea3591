#include "compat/compat.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "model/implication.hpp"

namespace optstate::codegen {
namespace {

using expression::Node;
using expression::Op;

// Whether `next` is what reads the value that `previous` wrote.
bool inherits(const Field& next, const Field& previous) {
  const expression::WireName old_wire = previous.wire();
  if (next.wire() == old_wire) return true;
  return std::ranges::any_of(expression::split_names(next.text("was")), [&](const auto& alias) {
    return expression::parse_wire_name(alias) == old_wire ||
           (old_wire.is_plain() && expression::matches_key(alias, old_wire.key));
  });
}

const Field* successor(const Field& previous, const Table* next) {
  if (next == nullptr) return nullptr;
  const Field* found = nullptr;
  for (const Field& field : next->fields) {
    if (inherits(field, previous) && (found == nullptr || field.name == previous.name)) {
      found = &field;
    }
  }
  return found;
}

class Comparison {
 public:
  Comparison(const Optimizer& previous, const Optimizer& next, Diagnostics& diagnostics)
      : previous_(previous), next_(next), diagnostics_(diagnostics) {}

  void run() {
    if (next_.version < previous_.version) {
      report(next_, "its version went from {} down to {}", previous_.version, next_.version);
    }
    if (next_.version > previous_.version && next_.has("migrate")) return;
    if (next_.version > previous_.version) {
      report(next_, "version {} has no 'migrate' function for older files", next_.version);
    } else if (previous_.has("migrate") && !next_.has("migrate")) {
      report(next_, "its 'migrate' function was removed");
    }
    if (next_.has("ordered") && !previous_.has("ordered")) report(next_, "it became 'ordered'");
    if (next_.first_param_only && !previous_.first_param_only) {
      report(next_, "its state became 'first_param_only'");
    }
    if (next_.has("predicate") && !previous_.has("predicate")) {
      report(next_, "it gained a predicate, which may refuse old files");
    }
    const auto layout = [](const Optimizer& optimizer) {
      return std::tuple(optimizer.inner.has_value(),
                        optimizer.inner ? optimizer.inner->text("wire") : "",
                        optimizer.state_field.text("wire"));
    };
    if (layout(previous_) != layout(next_))
      report(next_, "the optimizer inside it, or its keys, changed");
    compare_rule({}, previous_, {}, next_, "check", "True", implies);
    compare(previous_.global, next_.global);
    compare(previous_.group, next_.group);
    compare(previous_.state, next_.state);
  }

 private:
  template <class... Arguments>
  void report(const Declaration& where, fmt::format_string<Arguments...> format,
              Arguments&&... arguments) {
    diagnostics_.error(where.at,
                       fmt::format("breaking change to '{}': {}", where.name,
                                   fmt::format(format, std::forward<Arguments>(arguments)...)));
  }

  static void substitute_constants(Node& node, const Optimizer& optimizer, const Table& table) {
    for (Node& child : node.children) substitute_constants(child, optimizer, table);
    if (node.op != Op::name || table.find(node.text) != nullptr) return;
    const auto constant = std::ranges::find(optimizer.constants, node.text, &Field::name);
    if (constant != optimizer.constants.end()) node = expression::parse(constant->fallback);
  }

  // Spells an old rule with the fields' new names.
  void follow_renames(Node& node, const Table& old_table, const Table& new_table) const {
    const auto follow = [&](const Table* from, const Table* to) {
      const Field* const field = from == nullptr ? nullptr : from->find(node.text);
      if (const Field* renamed = field ? successor(*field, to) : nullptr) node.text = renamed->name;
    };
    if (node.op == Op::name) follow(&old_table, &new_table);
    if (node.op == Op::attribute && node.children[0].op == Op::name) {
      if (node.children[0].text == "group") follow(previous_.group, next_.group);
      if (node.children[0].text == "global") follow(previous_.global, next_.global);
    }
    for (Node& child : node.children) follow_renames(child, old_table, new_table);
  }

  void compare(const Table* previous, const Table* next) {
    if (previous != nullptr) {
      if (previous->has("open") && (next == nullptr || !next->has("open"))) {
        report(next ? static_cast<const Declaration&>(*next) : next_, "it is no longer 'open'");
      }
      for (const Field& field : previous->fields) {
        if (const Field* later = successor(field, next)) {
          compare_values(field, *later);
          compare_rules(*previous, field, *next, *later);
        } else {
          report(field,
                 "it was removed; if it was renamed, add was: \"{}\", and otherwise keep it as "
                 "'deprecated'",
                 field.has("wire") ? field.text("wire") : field.name);
        }
      }
    }
    if (next == nullptr) return;
    for (const Field& field : next->fields) {
      const auto precedes = [&](const Field& old) { return inherits(field, old); };
      if (previous != nullptr && std::ranges::any_of(previous->fields, precedes)) continue;
      if (field.fallback.empty() && !field.has("optional") && !field.has("backfill") &&
          !is_off_in_old_files(field)) {
        report(field, "old files lack it; give it a default, 'optional' or 'backfill'");
      }
    }
  }

  // A new field under a new option whose default switches it off.
  bool is_off_in_old_files(const Field& field) const {
    if (!field.has("when")) return false;
    Node when = expression::parse(field.text("when"));
    for (const Field& option : next_.group->fields) {
      const auto precedes = [&](const Field& old) { return inherits(option, old); };
      if (option.fallback.empty() || std::ranges::any_of(previous_.group->fields, precedes)) {
        continue;
      }
      const std::string subject = "group." + option.name;
      if (option.fallback == "False" && implies(when, expression::parse(subject))) return true;
      if (implies(when, expression::parse(subject + " != " + option.fallback))) return true;
    }
    return false;
  }

  void compare_values(const Field& previous, const Field& next) {
    const bool widened = next.type == FieldType::any ||
                         (previous.type == FieldType::integer && next.type == FieldType::real);
    if ((previous.type != next.type && !widened) || previous.container != next.container) {
      report(next, "its type changed");
      return;
    }
    if (next.has("deprecated") && next.type == FieldType::any)
      return compare_aliases(previous, next);
    if (!previous.fallback.empty() && !next.has("deprecated") &&
        (next.fallback.empty() || !expression::same(expression::parse(previous.fallback),
                                                    expression::parse(next.fallback)))) {
      report(next, "its default, which fills in files that lack it, went from {} to {}",
             previous.fallback, next.fallback.empty() ? "none" : next.fallback);
    }
    if (next.choices != nullptr && previous.choices == nullptr) report(next, "it became an enum");
    if (next.choices != nullptr && previous.choices != nullptr) {
      for (const std::string& value : previous.choices->values) {
        if (std::ranges::count(next.choices->values, value) == 0) {
          report(next, "the value '{}' was removed", value);
        }
      }
    }
    if (previous.nullable && !next.nullable && !next.has("deprecated"))
      report(next, "it can no longer be None");
    if (next.has("counter") && !previous.has("counter")) {
      report(next, "it became a counter, which cannot be negative");
    }
    const bool tolerates_absence =
        next.has("optional") || next.has("backfill") || !next.fallback.empty();
    if ((previous.has("optional") || previous.has("backfill")) && !tolerates_absence) {
      report(next, "it became required");
    }
    const std::vector<std::string> held = expression::split_names(previous.text("values"));
    for (const std::string& word : expression::split_names(next.text("values"))) {
      const bool follows = word == "non_negative" && std::ranges::count(held, "positive") > 0;
      if (!follows && std::ranges::count(held, word) == 0)
        report(next, "its values must now be {}", word);
    }
    if (previous.has("sparse") && !next.has("sparse")) report(next, "it can no longer be sparse");
    if (previous.has("null_items") && previous.text("null_items") != next.text("null_items")) {
      report(next, "its 'null_items' changed");
    }
    if (next.has("class") && next.text("class") != previous.text("class")) {
      report(next, "its 'class' changed");
    }
    compare_aliases(previous, next);
    if (next.table != nullptr) compare(previous.table, next.table);
  }

  void compare_aliases(const Field& previous, const Field& next) {
    const std::vector<std::string> aliases = expression::split_names(next.text("was"));
    for (const std::string& alias : expression::split_names(previous.text("was"))) {
      if (std::ranges::count(aliases, alias) == 0 &&
          expression::parse_wire_name(alias) != next.wire()) {
        report(next, "its earlier name '{}' was dropped", alias);
      }
    }
  }

  using Verdict = bool (*)(const Node& old_rule, const Node& rule);

  void compare_rule(const Table& old_table, const Declaration& previous, const Table& new_table,
                    const Declaration& next, std::string_view name, std::string_view otherwise,
                    Verdict is_harmless) {
    const std::string_view old_text = previous.has(name) ? previous.text(name) : otherwise;
    const std::string_view new_text = next.has(name) ? next.text(name) : otherwise;
    Node old_rule = expression::parse(old_text);
    Node new_rule = expression::parse(new_text);
    substitute_constants(old_rule, previous_, old_table);
    substitute_constants(new_rule, next_, new_table);
    follow_renames(old_rule, old_table, new_table);
    if (is_harmless(old_rule, new_rule)) return;
    if (old_text == new_text) {
      report(next, "a constant in its '{}' changed", name);
    } else {
      report(next, R"(its '{}' went from "{}" to "{}")", name, old_text, new_text);
    }
  }

  void compare_rules(const Table& old_table, const Field& previous, const Table& new_table,
                     const Field& next) {
    const auto check = [&](std::string_view name, std::string_view otherwise, Verdict is_harmless) {
      compare_rule(old_table, previous, new_table, next, name, otherwise, is_harmless);
    };
    const Verdict wider = [](const Node& old_rule, const Node& rule) {
      return covers(rule, old_rule);
    };
    check("check", "True", implies);
    check("length", "any", wider);
    check("item_when", previous.has("null_items") || !next.has("item_when") ? "any" : "True",
          wider);
    if (!next.has("optional") && !next.has("backfill") && next.fallback.empty())
      check("when", "True",
            [](const Node& old_rule, const Node& rule) { return implies(rule, old_rule); });
    if (previous.type == FieldType::tensor && next.type == FieldType::tensor) {
      check("shape", "param.shape", wider);
      check("dtype", "param.dtype", wider);
    }
  }

  const Optimizer& previous_;
  const Optimizer& next_;
  Diagnostics& diagnostics_;
};

}  // namespace

void check_compatibility(const Model& previous, const Model& next, Diagnostics& diagnostics) {
  for (const Optimizer& old : previous.optimizers) {
    const auto found = std::ranges::find(next.optimizers, old.kind(), &Optimizer::kind);
    if (found == next.optimizers.end()) {
      diagnostics.error(old.at, fmt::format("breaking change: the optimizer '{}' is gone from {}",
                                            old.kind(), next.sources.front().path));
    } else {
      Comparison(old, *found, diagnostics).run();
    }
  }
}

}  // namespace optstate::codegen
