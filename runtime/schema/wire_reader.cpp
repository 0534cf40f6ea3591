#include <algorithm>

#include "schema/wire.hpp"
#include "state/walk.hpp"

namespace optstate::detail {

bool WireReader::is_taken(const Value& value) const {
  return std::ranges::find(taken_, &value) != taken_.end();
}

const Value* WireReader::numbered(const std::string& pattern) {
  List items;
  for (std::size_t i = 0; i < wire_.size(); ++i) {
    const Key& key = wire_.key(i);
    const auto number =
        key.is_name() ? expression::number_in_key(pattern, key.name()) : std::nullopt;
    if (!number || *number >= kMostNumberedKeys) continue;
    items.resize(std::max(items.size(), *number + 1));
    items[*number] = *taken_.emplace_back(&wire_.value(i));
  }
  return items.empty() ? nullptr : &gathered_.emplace_front(std::move(items));
}

const Value* WireReader::at_key(const expression::WireName& name) {
  const bool has_any_prefix = name.key.starts_with('*');
  const Value* value = has_any_prefix ? nullptr : wire_.find(name.key);
  for (std::size_t i = 0; has_any_prefix && i < wire_.size() && value == nullptr; ++i) {
    const Key& key = wire_.key(i);
    if (key.is_name() && expression::matches_key(name.key, key.name())) value = &wire_.value(i);
  }
  if (value == nullptr) return name.is_numbered() ? numbered(name.key) : nullptr;
  if (!is_taken(*value)) {
    taken_.push_back(value);
    ++keys_taken_;
  }
  return value;
}

// A tuple may be shorter than the schema says, since an item may have been added since.
const Value* WireReader::look_up(const expression::WireName& name,
                                 std::span<const std::size_t> tuple_sizes) {
  const Value* value = at_key(name);
  for (std::size_t step = 0; step < name.path.size() && value != nullptr; ++step) {
    const auto& [index, subkey] = name.path[step];
    const bool is_new = std::ranges::count(entered_, value) == 0;
    if (is_new && !tuple_sizes.empty()) entered_.push_back(value);
    const std::vector<Value>* const items = items_of(*value);
    if (index && items != nullptr && (tuple_sizes.empty() || items->size() <= tuple_sizes[step])) {
      value = *index < items->size() ? &(*items)[*index] : nullptr;
    } else if (!index && value->is<Map>()) {
      entered_a_map_ = true;
      value = value->as<Map>().find(subkey);
      if (value != nullptr) taken_.push_back(value);
    } else {
      if (!is_new) return nullptr;
      Problem& problem = problems_.emplace_back(
          mismatch(Code::wrong_type, trail_.path(), "is", to_string(*value),
                   !index                ? "a map"
                   : tuple_sizes.empty() ? "a tuple"
                                         : "a tuple of " + counted(tuple_sizes[step], "item")));
      if (!name.key.empty()) problem.path.emplace_back(name.key);
      for (const expression::WireStep& before : std::span(name.path).first(step))
        problem.path.push_back(before.index ? Key(*before.index) : Key(before.subkey));
      return nullptr;
    }
  }
  return value;
}

const Value* WireReader::take(const TableRules& table, const FieldRules& first) {
  const expression::WireName& wire = first.wire;
  if (wire.key == kOtherKeys) {
    takes_others_ = true;
    Map others;
    for (std::size_t i = 0; i < wire_.size(); ++i) {
      if (!is_taken(wire_.value(i))) others.insert(wire_.key(i), wire_.value(i));
    }
    return &gathered_.emplace_front(std::move(others));
  }
  const Value* found = look_up(wire, first.tuple_sizes);
  if (found == nullptr && wire.path.size() > 1) {
    // optstate 0.2.0 took all but the last step for a part of the key.
    const std::string_view text = first.spec.wire;
    found = look_up({std::string(text.substr(0, text.rfind('['))), {wire.path.back()}}, {});
  }
  for (const std::size_t position : first.alternatives) {
    for (const expression::WireName& alias : table.fields[position].aliases) {
      const Value* const other = look_up(alias, {});
      if (other != nullptr && found != nullptr && other != found) {
        problems_.push_back({.code = Code::ambiguous,
                             .path = (trail_ / first.spec.name).path(),
                             .message = "is also given under its earlier name, " + alias.key});
      }
      if (found == nullptr) found = other;
    }
  }
  return found;
}

void WireReader::refuse(const Trail& trail) {
  problems_.push_back(
      {.code = Code::unexpected, .path = trail.path(), .message = "is not in the schema"});
}

void WireReader::refuse_rest(const Value& value, const Trail& trail) {
  if (std::ranges::count(entered_, &value) == 0) return;
  if (const std::vector<Value>* items = items_of(value)) {
    for (std::size_t i = 0; i < items->size(); ++i) refuse_rest((*items)[i], trail / i);
  } else if (const auto* entries = value.get_if<Map>()) {
    for (const auto& [key, item] : *entries)
      is_taken(item) ? refuse_rest(item, trail / key) : refuse(trail / key);
  }
}

void WireReader::take_rest(const TableRules& table, Map& extra) {
  if (keys_taken_ == wire_.size() && !entered_a_map_) return;
  for (std::size_t i = 0; i < wire_.size(); ++i) {
    const Key& key = wire_.key(i);
    const Value& value = wire_.value(i);
    if (is_taken(value)) {
      refuse_rest(value, trail_ / key);
    } else if (!takes_others_) {
      table.open ? void(extra.insert(key, value)) : refuse(trail_ / key);
    }
  }
}

}  // namespace optstate::detail
