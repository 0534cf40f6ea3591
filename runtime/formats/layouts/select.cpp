#include "formats/layouts/select.hpp"

#include <algorithm>

#include "formats/layouts/other_layouts.hpp"
#include "formats/layouts/python_layout.hpp"
#include "formats/layouts/wrapper_layout.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

std::string joined_key(const std::string& parent, const std::string& child) {
  return parent.empty() ? child : parent + "." + child;
}

// What is left of `key` if it starts with the whole segment or segments `name`. A number may stand
// in brackets, as messages print it.
std::optional<std::string_view> after(std::string_view key, std::string_view name) {
  const std::string bracketed = c10::str("[", name, "]");
  if (key.starts_with(bracketed)) name = bracketed;
  if (!key.starts_with(name)) return std::nullopt;
  key.remove_prefix(name.size());
  if (key.empty() || key.starts_with('[')) return key;
  return key.starts_with('.') ? std::optional(key.substr(1)) : std::nullopt;
}

template <class Visit>
void for_each_child(const Value& value, Visit visit) {
  if (const auto* map = value.get_if<Map>()) {
    for (const auto& [key, child] : *map) visit(key_text(key), child);
  } else if (const auto* items = items_of(value)) {
    for (std::size_t i = 0; i < items->size(); ++i) visit(std::to_string(i), (*items)[i]);
  }
}

// The items whose dotted names start with `prefix`, under the rest of their names.
template <class Items, class ValueOf>
std::optional<Value> under_prefix(const Items& items, std::string_view prefix, ValueOf value_of) {
  Map found;
  for (const auto& [key, item] : items) {
    const std::string name = key_text(key);
    if (name.size() > prefix.size() && name.starts_with(prefix) && name[prefix.size()] == '.')
      found.insert(name.substr(prefix.size() + 1), value_of(item));
  }
  return found.empty() ? std::nullopt : std::optional<Value>(std::move(found));
}

// An optimizer's parts, under the paths that messages and `diff` give them.
Value by_printed_paths(const StateTable& state) {
  List groups;
  for (const StateTable::Group& group : state.groups) groups.emplace_back(group.options);
  Map parts;
  for (std::size_t row = 0; row < state.size(); ++row)
    parts.insert(state.name(row), state.state(row));
  parts.insert("param_groups", std::move(groups));
  parts.insert("global", state.global);
  return parts;
}

std::optional<Value> descend(const Value& value, std::string_view key) {
  if (key.empty()) return value;
  std::optional<Value> found;
  for_each_child(value, [&](const std::string& name, const Value& child) {
    if (const auto rest = after(key, name); rest && !found) found = descend(child, *rest);
  });
  if (found || !value.is<Map>()) return found;
  if (is_python_optimizer(value))
    return descend(by_printed_paths(from_python(value.as<Map>())), key);
  return under_prefix(value.as<Map>(), key, std::identity());
}

bool is_optimizer(const Value& value) {
  const Map* const map = value.get_if<Map>();
  return map != nullptr &&
         (is_python_optimizer(value) || is_libtorch_archive(*map) || has_flat_optimizer(*map));
}

void find_optimizers(const Value& value, const std::string& key, std::vector<std::string>& keys) {
  if (is_optimizer(value)) {
    keys.push_back(key);
    return;
  }
  for_each_child(value, [&](const std::string& name, const Value& child) {
    if (child.is<Map>() || items_of(child) != nullptr)
      find_optimizers(child, joined_key(key, name), keys);
  });
}

// The entries as one dict, if none is an optimizer already: they may be the keys of one.
std::optional<Value> as_one_dict(const Document& document) {
  const auto is_value = [](const auto& entry) {
    return std::holds_alternative<Value>(entry.second);
  };
  return std::ranges::all_of(document, is_value) ? std::optional(root_of(document)) : std::nullopt;
}

void insert_below(Map& map, const std::string& key, Value value) {
  const std::size_t dot = key.find('.');
  const std::string step = key.substr(0, dot);
  if (dot == std::string::npos) return static_cast<void>(map.insert(step, std::move(value)));
  map.insert(step, Map());
  insert_below(map.at(step).as<Map>(), key.substr(dot + 1), std::move(value));
}

// It takes an optimizer out of the document.
std::optional<Entry> entry_at(Document& document, std::string_view key) {
  for (auto& [name, entry] : document) {
    const std::optional<std::string_view> rest = name == kRootEntry ? key : after(key, name);
    if (!rest) continue;
    if (const auto* state = std::get_if<StateTable>(&entry)) {
      if (rest->empty()) return std::move(entry);
      if (const auto found = descend(by_printed_paths(*state), *rest)) return *found;
    } else if (const auto found = descend(std::get<Value>(entry), *rest)) {
      return is_python_optimizer(*found) ? Entry(from_python(found->as<Map>())) : *found;
    }
  }
  const auto as_tree = [](const Entry& entry) { return root_of({{kRootEntry, entry}}); };
  return under_prefix(document, key, as_tree);
}

// The segments that could come next in a key.
std::string first_segments(const Document& document) {
  Dict<bool> segments;
  const auto add = [&](const std::string& name, const auto&) {
    segments.insert(name.substr(0, name.find('.', 1)), true);
  };
  for (const auto& [name, entry] : document) {
    const auto* const state = std::get_if<StateTable>(&entry);
    if (name != kRootEntry) add(name, entry);
    if (name == kRootEntry)
      for_each_child(state != nullptr ? by_printed_paths(*state) : std::get<Value>(entry), add);
  }
  std::string text;
  for (const auto& segment : segments) {
    if (text.size() > 200) return text + " and more";
    text += (text.empty() ? "" : ", ") + segment.first;
  }
  return text;
}

[[noreturn]] void refuse_key(const Document& document, const std::string& key) {
  std::string place = "its top level";
  std::string names = first_segments(document);
  for (std::size_t end = 0; (end = key.find_first_of(".[", end + 1)) != std::string::npos;) {
    Document copy = document;
    std::optional<Entry> found = entry_at(copy, key.substr(0, end));
    if (!found) break;
    place = key.substr(0, end);
    names = first_segments({{kRootEntry, *std::move(found)}});
  }
  fail(Code::missing, "it has nothing at the key '", key, "'",
       names.empty() ? "" : c10::str("; ", place, " has ", names));
}

}  // namespace

Document select(Document document, const std::string& key) {
  if (key.empty()) return document;
  std::optional<Entry> found = entry_at(document, key);
  if (!found) refuse_key(document, key);
  Document selected;
  selected.insert(kRootEntry, *std::move(found));
  return selected;
}

Value tree_at(Document document, const std::string& key) {
  if (key.empty()) return root_of(document);
  for (const auto& [name, entry] : document) {
    const std::optional<std::string_view> rest = name == kRootEntry ? key : after(key, name);
    if (!rest) continue;
    const auto* const state = std::get_if<StateTable>(&entry);
    const Value laid_out = state != nullptr ? as_class_saves(*state) : Value();
    if (const auto found = descend(state != nullptr ? laid_out : std::get<Value>(entry), *rest))
      return *found;
  }
  // This also takes a parameter's name as a step, and says what there is if the key leads nowhere.
  document = with_entries(std::move(document));
  return root_of(select(std::move(document), key));
}

Document with_entries(Document document) {
  Value* const root =
      document.contains(kRootEntry) ? std::get_if<Value>(&document.at(kRootEntry)) : nullptr;
  if (root == nullptr || !root->is<Map>() || is_optimizer(*root)) return document;
  Document entries;
  for (auto& [key, value] : root->as<Map>()) entries.insert(key_text(key), std::move(value));
  return entries;
}

Document placed_at_keys(Document document, const Dict<std::string>& keys,
                        Value (*as_tree)(const Document&)) {
  Document placed;
  const auto place = [&](const std::string& key, Entry entry) {
    if (!placed.insert(key, std::move(entry)))
      fail(Code::ambiguous, "two entries would lie at the key '", key, "'");
  };
  for (auto& [name, entry] : document) {
    const std::string& key = keys.contains(name) ? keys.at(name) : name;
    Value* const value = std::get_if<Value>(&entry);
    if (key.empty() && !name.empty() && value != nullptr && value->is<Map>()) {
      for (auto& [inner, item] : value->as<Map>()) place(key_text(inner), std::move(item));
    } else {
      place(key.empty() ? name : key, std::move(entry));
    }
  }
  Dict<bool> deep;
  for (const auto& [name, key] : keys) {
    const auto is_above = [&](const auto& item) { return key.starts_with(item.first + "."); };
    if (key.find('.', 1) != std::string::npos && std::ranges::none_of(placed, is_above))
      deep.insert(key, true);
  }
  Document nested;
  for (auto& [key, entry] : placed) {
    if (!deep.contains(key)) {
      nested.insert(key, std::move(entry));
      continue;
    }
    const std::size_t dot = key.find('.', 1);
    nested.insert(key.substr(0, dot), Value(Map()));
    insert_below(std::get<Value>(nested.at(key.substr(0, dot))).as<Map>(), key.substr(dot + 1),
                 as_tree({{kRootEntry, std::move(entry)}}));
  }
  return nested;
}

std::vector<std::string> optimizer_keys(const Document& document) {
  std::vector<std::string> keys;
  if (const std::optional<Value> whole = as_one_dict(document)) {
    find_optimizers(*whole, "", keys);
    return keys;
  }
  for (const auto& [name, entry] : document) {
    if (const auto* value = std::get_if<Value>(&entry)) {
      find_optimizers(*value, name, keys);
    } else {
      keys.push_back(name);
    }
  }
  return keys;
}

StateTable take_optimizer(Document document, const Schema* schema) {
  if (std::optional<StateTable> wrapper = schema ? find_wrapper(document, *schema) : std::nullopt)
    return *std::move(wrapper);
  if (auto* lone =
          document.size() == 1 ? std::get_if<StateTable>(&document.begin()->second) : nullptr)
    return std::move(*lone);
  const std::vector<std::string> keys = optimizer_keys(document);
  if (keys.empty()) fail(Code::missing, "it holds no optimizer");
  if (keys.size() > 1) {
    fail(Code::ambiguous, "it holds ", keys.size(),
         " optimizers; choose one by its key: ", c10::Join(", ", keys));
  }
  document = select(std::move(document), keys.front());
  if (auto* state = std::get_if<StateTable>(&document.begin()->second)) return std::move(*state);
  Value root = root_of(document);
  Map& map = root.as<Map>();
  if (is_python_optimizer(root)) return from_python(std::move(map));
  return is_libtorch_archive(map) ? from_libtorch_archive(map, schema)
                                  : from_flat_keys(map, schema);
}

}  // namespace optstate::detail
