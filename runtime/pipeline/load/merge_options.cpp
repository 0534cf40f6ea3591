#include "pipeline/load/merge_options.hpp"

#include <algorithm>
#include <array>

#include "pipeline/load/unmatched.hpp"
#include "schema/identity.hpp"
#include "schema/wire.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

// A stored tensor is known by its description, and by its element if it has just one.
Value comparable(const Value* value, Load& load) {
  Value copy = value == nullptr ? Value() : *value;
  if (!holds_tensor(copy)) return copy;
  if (load.options.dry_run) return to_string(copy);
  // A live tensor is copied, since the load may fill it before anyone reads the report.
  load.read_now(LoadMode::direct, [&](const TensorReplacer& read) {
    replace_tensors(copy, [&](const Value& tensor) {
      return tensor.is<Stored>() ? read(tensor) : Value(tensor.as<at::Tensor>().clone());
    });
  });
  return copy;
}

class OptionMerger {
 public:
  OptionMerger(const Record& live, std::span<const Record* const> sources, const Trail& trail,
               Load& load)
      : live_(live), sources_(sources), trail_(trail), load_(load) {}

  // `wire_key` is another name under which a policy may be given.
  // `find` gives the option in a record, or null; so does the result.
  template <class Find>
  const Value* merge(const Key& key, const std::string& wire_key, Find find) {
    const std::string name = to_string(key);
    load_.known_options.insert({name, wire_key});
    const Value* const mine = find(live_);
    if (sources_.empty()) return mine;
    const Value* const theirs = find(*sources_.front());
    const Value before = comparable(mine, load_);
    const Value after = comparable(theirs, load_);
    const bool agreed = std::all_of(
        sources_.begin() + 1, sources_.end(),
        [&](const Record* source) { return comparable(find(*source), load_) == after; });
    const OptionPolicy policy = policy_for(name, wire_key);
    const Path path = (trail_ / key).path();
    const bool takes_saved = policy == OptionPolicy::take_saved && agreed;
    const Value* const chosen = takes_saved ? theirs : mine;
    if (agreed && before == after) return chosen;

    if (takes_saved) {
      load_.report.changed.push_back({load_.labelled(to_string(path)), before, after});
    } else if (agreed && policy == OptionPolicy::require_equal) {
      load_.add(mismatch(Code::bad_value, path, "is", to_string(after), to_string(before)));
    } else if (policy == OptionPolicy::keep_live ||
               (policy == OptionPolicy::take_saved && load_.options.allow_regrouping)) {
      load_.note({.path = path,
                  .message = "stays " + to_string(before) + "; the file has " +
                             (agreed ? to_string(after) : "several values")});
    } else {
      load_.add({.code = Code::wrong_groups,
                 .path = path,
                 .message = "has several values in the file for this group's members"});
    }
    return chosen;
  }

 private:
  OptionPolicy policy_for(const std::string& name, const std::string& wire_key) const {
    const OptionPolicy* policy = load_.options.policies.find(name);
    if (policy == nullptr) policy = load_.options.policies.find(wire_key);
    return policy == nullptr ? load_.options.default_policy : *policy;
  }

  const Record& live_;
  std::span<const Record* const> sources_;
  const Trail& trail_;
  Load& load_;
};

}  // namespace

void refuse_defaults(const SchemaRules& rules, const Map& saved, const Record& live, Record& record,
                     const Trail& trail, Load& load) {
  for (const FieldRules& field : rules.group.fields) {
    const std::string& key = field.wire.key;
    if (!field.fallback || field.spec.backfill || field.spec.counter || !live[field.slot]) continue;
    Problems reported_already;
    const Cells cells(saved);
    if (WireReader(cells, trail, reported_already).take(rules.group, field) != nullptr ||
        !reported_already.empty())
      continue;
    // What PyTorch has added over the years are flags, and numbers whose default turns them off.
    const bool is_flag = field.fallback->is<bool>() || field.fallback->is<None>();
    const bool is_cut_short = saved.contains(key) && items_of(saved.at(key)) != nullptr;
    const bool is_as_old_as_its_class =
        is_shipped(rules.spec.kind) &&
        (is_cut_short || (!is_flag && *live[field.slot] != *field.fallback));
    if (key != "lr" && !is_as_old_as_its_class) continue;
    record[field.slot] = live[field.slot];
    const OptionPolicy* const policy = load.options.policies.find(key);
    if ((policy != nullptr ? *policy : load.options.default_policy) != OptionPolicy::keep_live)
      report_unmatched({key}, {}, trail.path(), "the optimizer", /*suggest=*/false, load);
  }
}

Record merge_options(const TableRules& table, const Record& live,
                     std::span<const Record* const> sources, const Trail& trail, Load& load) {
  OptionMerger merger(live, sources, trail, load);
  Record merged = table.blank();
  for (const FieldRules& field : table.fields) {
    const auto find = [&](const Record& record) {
      return record[field.slot] ? &*record[field.slot] : nullptr;
    };
    if (field.spec.deprecated) {
      if (!sources.empty()) merged[field.slot] = (*sources.front())[field.slot];
    } else if (const Value* value = merger.merge(field.spec.name, field.wire.key, find))
      merged[field.slot] = *value;
  }
  Map keys;
  for (const Record* source : sources) {
    for (const auto& entry : source->extra) keys.insert(entry.first, {});
  }
  for (const auto& entry : live.extra) keys.insert(entry.first, {});
  for (const auto& entry : keys) {
    const auto find = [&](const Record& record) { return record.extra.find(entry.first); };
    if (const Value* value = merger.merge(entry.first, to_string(entry.first), find))
      merged.extra.insert(entry.first, *value);
  }
  return merged;
}

void merge_settings(Map& saved, const LiveOptimizer& live, Load& load) {
  const Trail trail("global");
  for (const FieldRules& field : live.rules().global.fields) {
    const std::optional<Value>& own = live.global[field.slot];
    if (!field.spec.setting || !own) continue;
    const std::string& key = field.wire.key;
    if (saved.insert(key, *own))
      load.note({.path = (trail / key).path(),
                 .message = "is not in the file, and stays " + to_string(*own)});
    Record theirs = live.global;
    theirs[field.slot] = saved.at(key);
    const std::array<const Record*, 1> sources = {&theirs};
    saved[key] = *OptionMerger(live.global, sources, trail, load)
                      .merge(field.spec.name, key,
                             [&](const Record& record) { return &*record[field.slot]; });
  }
}

}  // namespace optstate::detail
