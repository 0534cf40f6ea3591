#include "pipeline/entries/integer_keys.hpp"

#include <algorithm>

#include "state/walk.hpp"

namespace optstate::detail {
namespace {

std::optional<std::int64_t> number_spelt(const Key& key) {
  const std::int64_t number = key.is_name() ? std::strtoll(key.name().c_str(), nullptr, 10) : 0;
  return key == Key(std::to_string(number)) ? std::optional(number) : std::nullopt;
}

}  // namespace

void restore_integer_keys(Value& saved, const Value& live, const Trail& trail, Load& load) {
  const Value none;
  if (auto* items = saved.get_if<List>()) {
    const std::vector<Value>* const own = items_of(live);
    for (std::size_t i = 0; i < items->size(); ++i)
      restore_integer_keys((*items)[i], own != nullptr && i < own->size() ? (*own)[i] : none,
                           trail / i, load);
  }
  if (!saved.is<Map>()) return;
  // DCP flattens a Counter like any dict, and pickle describes one as a call with a dict.
  if (const auto* counter = live.get_if<Object>(); counter && counter->name == "Counter") {
    Object restored = *counter;
    restore_integer_keys(saved, counter->arguments.at(0), trail, load);
    restored.arguments.at(0) = std::move(saved);
    saved = std::move(restored);
    return;
  }
  const Map empty;
  const Map& own = live.is<Map>() ? live.as<Map>() : empty;
  const bool has_integers =
      std::ranges::any_of(own, [](const auto& entry) { return !entry.first.is_name(); });
  const bool has_digits = std::ranges::any_of(
      own, [](const auto& entry) { return number_spelt(entry.first).has_value(); });
  Map restored;
  restored.subclass = saved.as<Map>().subclass || !own.subclass || holds_tensor(*own.subclass)
                          ? saved.as<Map>().subclass
                          : own.subclass;
  bool is_in_doubt = false;
  for (auto& [saved_key, value] : saved.as<Map>()) {
    const std::optional<std::int64_t> number =
        own.contains(saved_key) ? std::nullopt : number_spelt(saved_key);
    is_in_doubt = is_in_doubt || (number && has_integers == has_digits && !own.contains(*number));
    const Key key = number && has_integers ? Key(*number) : saved_key;
    const Value* const counterpart = own.find(key);
    restore_integer_keys(value, counterpart != nullptr ? *counterpart : none, trail / key, load);
    // dcp.load() leaves a key under both spellings, and the text is the one that it filled.
    if (number || !restored.contains(key)) restored[key] = std::move(value);
  }
  saved = std::move(restored);
  if (is_in_doubt)
    load.warn(to_string(trail.path()) +
              " has keys of digits, which DCP may have made from integers");
}

bool is_dropped_by_dcp(const Value& value) {
  if (const List* items = value.get_if<List>())
    return !items->empty() && std::ranges::all_of(*items, is_dropped_by_dcp);
  return value.is<Map>() && std::ranges::all_of(value.as<Map>(), [](const auto& entry) {
           return is_dropped_by_dcp(entry.second);
         });
}

void restore_empty_dicts(Value& saved, const Value& live) {
  if (saved.is<Map>() && live.is<Map>()) {
    for (const auto& [key, own] : live.as<Map>()) {
      if (Value* const item = saved.as<Map>().find(key)) {
        restore_empty_dicts(*item, own);
      } else if (is_dropped_by_dcp(own)) {
        saved.as<Map>().insert(key, own);
      }
    }
  } else if (saved.is<List>() && live.is<List>()) {
    List& items = saved.as<List>();
    const List& own = live.as<List>();
    const std::size_t both = std::min(items.size(), own.size());
    for (std::size_t i = 0; i < both; ++i) restore_empty_dicts(items[i], own[i]);
    const auto rest = own.begin() + static_cast<std::ptrdiff_t>(both);
    // DCP stores an empty list whole.
    if (!items.empty() && std::all_of(rest, own.end(), is_dropped_by_dcp))
      items.insert(items.end(), rest, own.end());
  }
}

}  // namespace optstate::detail
