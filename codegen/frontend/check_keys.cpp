#include "frontend/check_keys.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace optstate::codegen {
namespace {

using expression::WireName;

void check_pattern(const Field& field, const Table& table, Diagnostics& diagnostics) {
  const WireName wire = field.wire();
  const std::string_view text = field.text("wire");
  if (text.starts_with('*')) {
    if (text != "*" || !field.has("keys") || field.nullable || &field != &table.fields.back())
      diagnostics.error(
          field.at, "only a table's last field, a map, can take all other keys with wire: \"*\"");
    return;
  }
  const bool is_plain_list =
      field.container == Container::list && wire.is_plain() && !field.nullable;
  const std::string rest =
      wire.is_numbered() ? expression::numbered_key(std::string(text), 0) : std::string(text);
  const bool looks_like_pattern =
      field.container != Container::none && rest.find_first_of("*{") != std::string::npos;
  if (looks_like_pattern || (wire.is_numbered() && !is_plain_list))
    diagnostics.error(field.at,
                      "for numbered keys, declare a list with no 'keys', and write {index} once, "
                      "as in wire: \"sum_{index}\"");
}

void check_tuples(const Field& field, const Table& table, Diagnostics& diagnostics) {
  const WireName wire = field.wire();
  for (std::size_t step = 0; step < wire.path.size(); ++step) {
    const std::size_t index = wire.path[step].index.value_or(0);
    const auto is_before = [&](const Field& field_before) {
      const WireName other = field_before.wire();
      return shared_steps(wire, other) == step && other.path.size() > step &&
             other.path[step].index == index - 1;
    };
    if (index > 0 && std::ranges::none_of(table.fields, is_before))
      diagnostics.error(field.at,
                        fmt::format("the tuple '{}' has a gap before item {}", wire.key, index));
  }
  if (!wire.is_plain() && wire.path.back().index && field.has_alternatives)
    diagnostics.error(field.at, "an item of a tuple has no alternatives");
  if (wire.key.empty() != table.is_tuple() || (table.is_tuple() && table.has("open")))
    diagnostics.error(field.at,
                      "a table that is a tuple has only keys such as \"[0]\", and is not 'open'");
}

void check_pair(const Field& earlier, const Field& field, Diagnostics& diagnostics) {
  const WireName first = earlier.wire();
  const WireName second = field.wire();
  if (clashes(first, second) || expression::number_in_key(first.key, second.key) ||
      expression::number_in_key(second.key, first.key)) {
    diagnostics.error(field.at, fmt::format("'{}' and '{}' use the key '{}' in different ways",
                                            earlier.name, field.name, second.key));
  }
  if (first == second && earlier.has("deprecated") != field.has("deprecated"))
    diagnostics.error(field.at,
                      fmt::format("'{}' and '{}' share a key, so a load cannot tell which to drop; "
                                  "use another key, or a 'migrate' function",
                                  earlier.name, field.name));
  const bool takes_all = !earlier.has("when") && earlier.is_scalar() && !earlier.choices;
  if (first == second && takes_all && earlier.type == field.type)
    diagnostics.error(field.at,
                      fmt::format("'{}' has the same wire name as '{}', which always matches first",
                                  field.name, earlier.name));
}

void check_aliases(const Field& field, const Table& table, Diagnostics& diagnostics) {
  for (const std::string& alias : expression::split_names(field.text("was"))) {
    const Location at = field.attributes.at("was").value_at;
    if (alias.find('*', 1) != std::string::npos)
      diagnostics.error(at, "'*' stands only at the start of an earlier name");
    for (const Field& other : table.fields) {
      const std::vector<std::string> others = expression::split_names(other.text("was"));
      const bool shared = other.wire() != field.wire() && std::ranges::count(others, alias) > 0;
      if (other.wire() == expression::parse_wire_name(alias) || shared)
        diagnostics.error(at, fmt::format("'{}' is already a name of '{}'", alias, other.name));
    }
  }
}

}  // namespace

void check_keys(const Table& table, Diagnostics& diagnostics) {
  for (const Field& field : table.fields) {
    check_pattern(field, table, diagnostics);
    check_tuples(field, table, diagnostics);
    check_aliases(field, table, diagnostics);
    for (const Field* earlier = table.fields.data(); earlier != &field; ++earlier)
      check_pair(*earlier, field, diagnostics);
  }
}

}  // namespace optstate::codegen
