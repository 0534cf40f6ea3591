#include "pipeline/entries/held_models.hpp"

#include <algorithm>
#include <map>

#include "optstate/detail/convert.hpp"
#include "pipeline/load/unmatched.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

using TensorSet = std::set<const c10::TensorImpl*>;
using WeightNames = std::set<std::string>;

TensorSet set_of_tensors(const std::vector<at::Tensor>& tensors) {
  TensorSet set;
  for (const at::Tensor& tensor : tensors) set.insert(tensor.unsafeGetTensorImpl());
  return set;
}

bool is_one_of(const Value& value, const TensorSet& tensors) {
  return value.is<at::Tensor>() && tensors.contains(value.as<at::Tensor>().unsafeGetTensorImpl());
}

// Visits each place that both trees have, a container before its items.
template <class Visit>
void walk_both(Value& saved, const Value& live, const Trail& trail, const Visit& visit) {
  visit(saved, live, trail);
  if (saved.is<Map>() && live.is<Map>()) {
    for (const auto& [key, own] : live.as<Map>()) {
      if (Value* const item = saved.as<Map>().find(key)) walk_both(*item, own, trail / key, visit);
    }
  } else if (const std::vector<Value>* own = items_of(live); own && items_of(saved)) {
    std::vector<Value>& items = to_items(saved);
    for (std::size_t i = 0; i < std::min(items.size(), own->size()); ++i)
      walk_both(items[i], (*own)[i], trail / i, visit);
  }
}

// Safetensors files keep only one of a tied weight's names.
void add_tied_names(Map& saved, const Map& live, const TensorSet& weights) {
  std::map<std::pair<const void*, std::int64_t>, std::vector<Key>> by_start;
  for (const auto& [key, value] : live) {
    if (!is_one_of(value, weights)) continue;
    const auto& weight = value.as<at::Tensor>();
    by_start[{weight.storage().unsafeGetStorageImpl(), weight.storage_offset()}].push_back(key);
  }
  for (const auto& [start, keys] : by_start) {
    const auto found = std::ranges::find_if(keys, [&](const Key& k) { return saved.contains(k); });
    if (found == keys.end()) continue;
    for (const Key& key : keys) {
      if (live.at(key).as<at::Tensor>().is_set_to(live.at(*found).as<at::Tensor>()))
        saved.insert(key, Value(saved.at(*found)));
    }
  }
}

// It is a weight's name, or one of DCP's flat keys for it, such as state.NAME.exp_avg.
bool is_key_for(const std::string& key, const WeightNames& names) {
  if (!key.starts_with("state.") && !key.starts_with("param_groups.")) return names.contains(key);
  const std::size_t start = key.find('.') + 1;
  for (auto end = key.find('.', start); end != std::string::npos; end = key.find('.', end + 1)) {
    if (names.contains(key.substr(start, end - start))) return true;
  }
  return names.contains(key);
}

void remove_weights(Value& saved, const Value& live, const WeightNames& names, Load& load) {
  walk_both(saved, live, {}, [&](Value& part, const Value& own, const Trail& trail) {
    if (!part.is<Map>() || !own.is<Map>()) return;
    Map rest;
    rest.subclass = part.as<Map>().subclass;
    std::vector<std::string> removed;
    for (auto& [key, value] : part.as<Map>()) {
      if (!own.as<Map>().contains(key) && is_key_for(key_text(key), names)) {
        removed.push_back(key_text(key));
        continue;
      }
      if (value.is<List>() && (key == Key("params") || key == Key("param_names"))) {
        std::erase_if(value.as<List>(), [&](const Value& name) {
          return name.is<std::string>() && names.contains(name.as<std::string>());
        });
      }
      rest.insert(key, std::move(value));
    }
    part = std::move(rest);
    report_unmatched({}, removed, trail.path(), "its state_dict()", /*suggest=*/false, load);
  });
}

}  // namespace

void fit_held_models(Value& saved, const StatePlan& plan, Load& load) {
  if (plan.weights.empty() && plan.optimizer_state.empty()) return;
  const Value& live = plan.live.value();
  const ViewDetails& view = *load.current().details;
  const TensorSet weights = set_of_tensors(plan.weights);
  WeightNames extra;
  walk_both(saved, live, {}, [&](Value& part, const Value& own, const Trail& trail) {
    const auto is_weight = [&](const auto& item) { return is_one_of(item.second, weights); };
    if (!part.is<Map>() || !own.is<Map>() || std::ranges::none_of(own.as<Map>(), is_weight)) return;
    add_tied_names(part.as<Map>(), own.as<Map>(), weights);
    for (const auto& [key, value] : part.as<Map>()) {
      if (!own.as<Map>().contains(key) && info_of(value)) extra.insert(key_text(key));
    }
    // Shards that no rank can place are gone already.
    std::string prefix;
    for (const auto& step : trail.path()) prefix += key_text(step.key) + "/";
    for (const std::string& leaf : view.unexpected) {
      if (leaf.starts_with(prefix)) extra.insert(leaf.substr(prefix.size()));
    }
  });
  if (load.options.allow_unexpected && !extra.empty()) remove_weights(saved, live, extra, load);

  const TensorSet moments = set_of_tensors(plan.optimizer_state);
  walk_both(saved, live, {}, [&](Value& part, const Value& own, const Trail& trail) {
    if (!info_of(part) || !(is_one_of(own, weights) || is_one_of(own, moments))) return;
    if (part.is<Stored>() && view.shards.contains(part.as<Stored>().get())) return;
    load.attempt(trail, [&] {
      part = in_live_dtype(part, own.as<at::Tensor>().scalar_type(), trail.path(), load);
    });
  });
}

}  // namespace optstate::detail
