#include "schema/flat_keys.hpp"

#include <charconv>

namespace optstate::detail {
namespace {

using Keys = std::vector<Key>;

std::optional<Keys> under(Key first, std::optional<Keys> rest) {
  if (rest) rest->insert(rest->begin(), std::move(first));
  return rest;
}

std::optional<Key> map_key(const FieldRules& field, std::string_view text) {
  if (field.spec.container == Container::string_map) return Key(text);
  std::int64_t index = 0;
  std::from_chars(text.begin(), text.end(), index);
  return std::to_string(index) == text ? std::optional<Key>(index) : std::nullopt;
}

// The keys inside a field's value. A map of tables takes its key up to the first dot.
std::optional<Keys> keys_inside(const FieldRules& field, std::string_view rest) {
  const bool is_table = field.spec.type == FieldType::table;
  if (field.spec.container == Container::list) return std::nullopt;
  if (field.spec.container == Container::none) {
    return is_table ? declared_keys(field.table, rest) : std::nullopt;
  }
  const std::size_t dot = is_table ? rest.find('.') : std::string_view::npos;
  const std::optional<Key> key = map_key(field, rest.substr(0, dot));
  if (!key) return std::nullopt;
  if (dot == std::string_view::npos) return Keys{*key};
  return under(*key, declared_keys(field.table, rest.substr(dot + 1)));
}

std::optional<Keys> keys_of(const FieldRules& field, const std::string& key,
                            std::span<const expression::WireStep> path, std::string_view suffix) {
  if (expression::matches_key(key, suffix)) return Keys{Key(suffix)};
  if (!suffix.starts_with(key) || suffix[key.size()] != '.') return std::nullopt;
  const std::string_view rest = suffix.substr(key.size() + 1);
  if (path.empty()) return under(key, keys_inside(field, rest));
  return path[0].index ? std::nullopt
                       : under(key, keys_of(field, path[0].subkey, path.subspan(1), rest));
}

}  // namespace

bool can_have_dots(const FieldRules& field) {
  return field.spec.type == FieldType::table || field.spec.container >= Container::string_map ||
         (!field.wire.is_plain() && !field.wire.path[0].index) ||
         field.wire.key.find('.') != std::string::npos ||
         field.spec.was.find_first_of(".*[") != std::string_view::npos;
}

std::optional<Keys> declared_keys(const TableRules& table, std::string_view suffix) {
  for (const FieldRules& field : table.fields) {
    if (auto keys = keys_of(field, field.wire.key, field.wire.path, suffix)) return keys;
    for (const expression::WireName& alias : field.aliases) {
      if (auto keys = keys_of(field, alias.key, alias.path, suffix)) return keys;
    }
  }
  return std::nullopt;
}

}  // namespace optstate::detail
