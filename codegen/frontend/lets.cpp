#include "frontend/lets.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <set>

#include "expression/expression.hpp"
#include "expression/lexer.hpp"
#include "model/attributes.hpp"

namespace optstate::codegen {
namespace {

using expression::SyntaxError;
using expression::Token;
using Replace = std::function<std::optional<Attribute>(const Token& name)>;

// `rule` with some of its names replaced. Throws SyntaxError.
Attribute rewritten(const Attribute& rule, const Replace& replace) {
  Attribute result{
      "", rule.name_at, rule.value_at, {}, rule.as_written.empty() ? rule.value : rule.as_written};
  const auto append = [&](const Attribute& from, std::size_t first, std::size_t last) {
    result.value += from.value.substr(first, last - first);
    for (std::size_t i = first; i < last; ++i) result.origins.push_back(from.location_of(i));
  };
  std::size_t copied = 0;
  const std::vector<Token> tokens = expression::tokenize(rule.value);
  for (std::size_t i = 0; i + 1 < tokens.size(); ++i) {
    if ((i > 0 && tokens[i - 1].text == ".") || tokens[i + 1].text == "(") continue;
    const std::optional<Attribute> body = replace(tokens[i]);
    if (!body) continue;
    append(rule, copied, tokens[i].offset);
    append(*body, 0, body->value.size());
    copied = tokens[i].offset + tokens[i].text.size();
    constexpr std::size_t kLongest = 1 << 14;
    if (result.value.size() > kLongest)
      throw SyntaxError(0, "this expression is too long once its names are written out");
  }
  append(rule, copied, rule.value.size());
  result.origins.push_back(rule.location_of(rule.value.size()));
  return result;
}

Attribute in_parentheses(Attribute body) {
  body.value = "(" + body.value + ")";
  body.origins.insert(body.origins.begin(), body.value_at);
  body.origins.resize(body.value.size(), body.value_at);
  return body;
}

template <class Rewrite>
void rewrite_rules(Field& field, Diagnostics& diagnostics, Rewrite rewrite) {
  for (auto& [name, rule] : field.attributes) {
    try {
      if (find_attribute(name)->takes == Takes::expression) rule = rewrite(name, rule);
    } catch (const SyntaxError& error) {
      diagnostics.error(rule.location_of(error.offset()), error.what());
    }
  }
}

Attribute outer_index(Location at) { return {"outer.index", at, at, {at}}; }

class OuterLets {
 public:
  OuterLets(Model& model, Diagnostics& diagnostics) : diagnostics_(diagnostics) {
    for (Table& table : model.tables) tables_.emplace(&table, std::pair(&table, table));
  }

  struct Let {
    Field field;
    const Table* home;
    int depth;  // How many lists lie around it.
  };

  void enter(const Table* place, std::vector<Let> lets, int depth) {
    if (place == nullptr) return;
    auto& [shared, as_declared] = tables_.at(place);
    Table table = as_declared;
    std::erase_if(lets, [&](const Let& let) { return table.find(let.field.name) != nullptr; });
    for (Field& let : table.lets) expand(let, table, lets, depth);
    for (Field& field : table.fields) {
      expand(field, table, lets, depth);
      std::vector<Let> inner = lets;
      for (Field let : field.lets) {
        expand(let, table, lets, depth);
        inner.insert(inner.begin(), {std::move(let), place, depth});
      }
      enter(field.table, std::move(inner), depth + (field.container == Container::list ? 1 : 0));
    }
    const auto has_same_rules = [](const Field& a, const Field& b) {
      return std::ranges::all_of(
          a.attributes, [&](const auto& rule) { return b.text(rule.first) == rule.second.value; });
    };
    if (entered_.insert(place).second) {
      *shared = std::move(table);
    } else if (!std::ranges::equal(table.fields, shared->fields, has_same_rules)) {
      diagnostics_.error(
          table.at,
          "its rules mean different things in the tables that hold it; declare one table for each");
    }
  }

 private:
  void expand(Field& field, const Table& table, const std::vector<Let>& lets, int depth) {
    rewrite_rules(field, diagnostics_, [&](const std::string& name, const Attribute& rule) {
      const int here = depth + (is_per_item(field, name) ? 1 : 0);
      return rewritten(rule, [&](const Token& token) -> std::optional<Attribute> {
        // In one of the table's own lets, `index` is the table's position. Lets lie above the rule.
        const Location at = rule.location_of(token.offset);
        if (token.text == "index" && here > std::max(depth, 1) &&
            at.offset < rule.value_at.offset && !table.find("index"))
          return outer_index(at);
        const auto let = std::ranges::find(
            lets, token.text, [](const Let& each) -> std::string_view { return each.field.name; });
        if (let == lets.end()) return std::nullopt;
        return in_parentheses(moved_inwards(*let, table, here - std::max(let->depth, 1), token));
      });
    });
  }

  static Attribute moved_inwards(const Let& let, const Table& table, int lists, const Token& use) {
    const Attribute& body = let.field.attributes.at("let");
    return rewritten(body, [&](const Token& token) -> std::optional<Attribute> {
      const bool is_too_far =
          (token.text == "index" && lists > 1) || (token.text == "outer" && lists > 0);
      if (is_too_far || let.home->find(token.text) != nullptr || table.find(token.text) != nullptr)
        throw SyntaxError(use.offset,
                          fmt::format("'{}' reads '{}' of {}, which this rule cannot see", use.text,
                                      token.text, let.home->name));
      if (token.text != "index" || lists < 1) return std::nullopt;
      return outer_index(body.location_of(token.offset));
    });
  }

  Diagnostics& diagnostics_;
  std::map<const Table*, std::pair<Table*, Table>> tables_;
  std::set<const Table*> entered_;
};

}  // namespace

std::vector<Field> expand_lets(std::vector<Field>& fields, Diagnostics& diagnostics) {
  std::vector<Field> lets;
  const auto is_let = [](const Field& field) { return field.has("let"); };
  if (std::ranges::none_of(fields, is_let)) return lets;
  for (auto field = fields.begin(); field != fields.end(); ++field) {
    rewrite_rules(*field, diagnostics, [&](const std::string& /*name*/, const Attribute& rule) {
      return rewritten(rule, [&](const Token& token) -> std::optional<Attribute> {
        const auto below = std::ranges::find(field, fields.end(), token.text, &Field::name);
        if (below != fields.end() && is_let(*below))
          throw SyntaxError(token.offset,
                            fmt::format("'{}' must be declared above this field", token.text));
        const auto let = std::ranges::find(lets, token.text, &Field::name);
        if (let == lets.end()) return std::nullopt;
        return in_parentheses(let->attributes.at("let"));
      });
    });
    if (field->table != nullptr) field->lets = lets;
    if (!is_let(*field)) continue;
    if (field->attributes.size() > 1 || !field->fallback.empty())
      diagnostics.error(field->at,
                        "a 'let' is not saved, so it takes no default or other attribute");
    lets.push_back(*field);
  }
  std::erase_if(fields, is_let);
  return lets;
}

void expand_outer_lets(Model& model, Diagnostics& diagnostics) {
  OuterLets lets(model, diagnostics);
  for (const Optimizer& optimizer : model.optimizers) {
    for (const Table* table : {optimizer.global, optimizer.group, optimizer.state})
      lets.enter(table, {}, 0);
  }
}

}  // namespace optstate::codegen
