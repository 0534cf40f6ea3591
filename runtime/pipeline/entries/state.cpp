#include "pipeline/entries/state.hpp"

#include "pipeline/entries/held_models.hpp"
#include "pipeline/entries/integer_keys.hpp"
#include "pipeline/entries/shard_leaves.hpp"
#include "pipeline/entries/shared_tensors.hpp"
#include "pipeline/entries/unshared_tensors.hpp"
#include "pipeline/load/unmatched.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

std::vector<std::string> keys_only_in(const Map& map, const Map& other) {
  std::vector<std::string> keys;
  for (const auto& entry : map) {
    if (!other.contains(entry.first)) keys.push_back(key_text(entry.first));
  }
  return keys;
}

// An object's state mixes progress with settings, such as a scheduler's T_max, and a load
// overwrites both.
void report_changes(const Map& state, const Map& live, const Path& path, Load& load) {
  for (const auto& [key, before] : live) {
    const Value& after = state.at(key);
    if (key_text(key).starts_with('_') || !is_short(before) || !is_short(after) || before == after)
      continue;
    Path full = path;
    full.emplace_back(key);
    load.report.changed.push_back({load.labelled(to_string(full)), before, after});
  }
}

// A scheduler has an item for each of its optimizer's groups in these.
void require_as_many_groups(const Map& state, const Map& live, const Path& path, Load& load) {
  for (const char* key : {"base_lrs", "min_lrs"}) {
    const List* const own = live.contains(key) ? live.at(key).get_if<List>() : nullptr;
    const List* const saved = own != nullptr ? state.at(key).get_if<List>() : nullptr;
    if (saved == nullptr || saved->size() == own->size() || !live.contains("last_epoch")) continue;
    load.add(mismatch(Code::wrong_groups, path, "was saved for", counted(saved->size(), "group"),
                      std::to_string(own->size())));
    load.hint = "build the groups as they were saved, or leave the scheduler out of this load";
    return;
  }
}

// Most load_state_dict() methods take any keys, and so the state of another class.
void fit_keys(Map& state, const Map& live, const Path& path, bool takes_new_keys, Load& load) {
  const std::vector<std::string> unexpected =
      takes_new_keys ? std::vector<std::string>() : keys_only_in(state, live);
  report_unmatched(keys_only_in(live, state), unexpected, path, "its state_dict()",
                   /*suggest=*/false, load);
  for (const std::string& key : unexpected) state.erase(key);
  for (const auto& [key, value] : live) state.insert(key, value);
  if (takes_new_keys) return;
  report_changes(state, live, path, load);
  require_as_many_groups(state, live, path, load);

  constexpr const char* kParts = "_schedulers";  // Of SequentialLR and ChainedScheduler.
  const List* const own = live.contains(kParts) ? live.at(kParts).get_if<List>() : nullptr;
  if (own == nullptr) return;
  List& parts = state.at(kParts).as<List>();
  if (parts.size() != own->size())
    load.add(mismatch(Code::wrong_shape, {kParts}, "has length", std::to_string(parts.size()),
                      std::to_string(own->size())));
  for (std::size_t i = 0; i < std::min(parts.size(), own->size()); ++i)
    fit_keys(parts[i].as<Map>(), (*own)[i].as<Map>(), {kParts, i}, false, load);
}

bool has_a_key_of(const Value& saved, const Value& live) {
  return !saved.is<Map>() || !live.is<Map>() || live.as<Map>().empty() ||
         keys_only_in(live.as<Map>(), saved.as<Map>()).size() < live.as<Map>().size();
}

void fit(Value& saved, const StatePlan& plan, Load& load) {
  const Value& live = plan.live.value();
  require_no_copied_parameters(live, load);
  if (load.keys_may_be_text) {
    restore_integer_keys(saved, live, {}, load);
    restore_empty_dicts(saved, live);
  }
  fit_held_models(saved, plan, load);
  // A dict with keys such as paths or enums is no Map, and an empty one lacks none of them.
  const Object* const other = saved.get_if<Object>();
  const bool has_other_keys = plan.takes_new_keys && other != nullptr && other->name == "dict";
  if (live.is<Map>() && !(has_other_keys && live.as<Map>().empty()))
    fit_keys(saved.as<Map>(), live.as<Map>(), {}, plan.takes_new_keys, load);
  follow_live_devices(saved, live, load.homes);
  if (plan.replaces_tensors) fill_shared_tensors(saved, plan, load);
  place_shards(saved, plan, load);
  fill_unshared_tensors(saved, plan, load);
}

}  // namespace

bool is_short(const Value& value) {
  constexpr std::size_t kMostItems = 32;
  if (const std::vector<Value>* items = items_of(value))
    return items->size() <= kMostItems && std::ranges::all_of(*items, is_short);
  const Map* const map = value.get_if<Map>();
  if (map != nullptr) return map->size() <= kMostItems && !holds_tensor(value);
  return !value.is<Bytes>() && !holds_tensor(value);
}

Value plan_state(Value saved, const StatePlan& plan, Load& load) {
  if (const Object* const object = saved.get_if<Object>();
      object != nullptr && object->state.is<Map>() && object->name == plan.class_name)
    saved = Value(object->state);
  load.hear_remarks();
  const bool matches = !plan.live || plan.takes_new_keys || has_a_key_of(saved, *plan.live);
  if (plan.live) fit(saved, plan, load);
  if (matches) load.report.loaded.push_back(load.labelled(""));
  if (load.wants_data())
    load.read_now(LoadMode::direct,
                  [&](const TensorReplacer& read) { replace_tensors(saved, read); });
  return saved;
}

}  // namespace optstate::detail
