#include "python/binding/participants.hpp"

#include "pipeline/load/unmatched.hpp"
#include "pipeline/rehearsal.hpp"
#include "python/binding/integer_keys.hpp"
#include "state/walk.hpp"

namespace optstate::python {
namespace {

std::vector<std::string> keys_only_in(const Map& map, const Map& other) {
  std::vector<std::string> keys;
  for (const auto& entry : map) {
    if (!other.contains(entry.first)) keys.push_back(detail::key_text(entry.first));
  }
  return keys;
}

bool is_short(const Value& value) {
  constexpr std::size_t kMostItems = 32;
  if (const std::vector<Value>* items = detail::items_of(value))
    return items->size() <= kMostItems && std::ranges::all_of(*items, is_short);
  const Map* const map = value.get_if<Map>();
  if (map != nullptr) return map->size() <= kMostItems && !detail::holds_tensor(value);
  return !value.is<Bytes>() && !detail::holds_tensor(value);
}

// An object's state mixes progress with settings, such as a scheduler's T_max, and a load
// overwrites both.
void report_changes(const Map& state, const Map& live, const Path& path, detail::Load& load) {
  for (const auto& [key, before] : live) {
    const Value& after = state.at(key);
    if (detail::key_text(key).starts_with('_') || !is_short(before) || !is_short(after) ||
        before == after)
      continue;
    Path full = path;
    full.emplace_back(key);
    load.report.changed.push_back({load.labelled(to_string(full)), before, after});
  }
}

// A scheduler has an item for each of its optimizer's groups in these.
void require_as_many_groups(const Map& state, const Map& live, const Path& path,
                            detail::Load& load) {
  for (const char* key : {"base_lrs", "min_lrs"}) {
    const List* const own = live.contains(key) ? live.at(key).get_if<List>() : nullptr;
    const List* const saved = own != nullptr ? state.at(key).get_if<List>() : nullptr;
    if (saved == nullptr || saved->size() == own->size() || !live.contains("last_epoch")) continue;
    load.add(detail::mismatch(Code::wrong_groups, path, "was saved for",
                              detail::counted(saved->size(), "group"),
                              std::to_string(own->size())));
    load.hint = "build the groups as they were saved, or leave the scheduler out of this load";
    return;
  }
}

// Most load_state_dict() methods take any keys, and so the state of another class.
void fit_keys(Map& state, const Map& live, const Path& path, bool takes_new_keys,
              detail::Load& load) {
  const std::vector<std::string> unexpected =
      takes_new_keys ? std::vector<std::string>() : keys_only_in(state, live);
  detail::report_unmatched(keys_only_in(live, state), unexpected, path, "its state_dict()",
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
    load.add(detail::mismatch(Code::wrong_shape, {kParts}, "has length",
                              std::to_string(parts.size()), std::to_string(own->size())));
  for (std::size_t i = 0; i < std::min(parts.size(), own->size()); ++i)
    fit_keys(parts[i].as<Map>(), (*own)[i].as<Map>(), {kParts, i}, false, load);
}

class StatefulParticipant final : public detail::Participant {
 public:
  explicit StatefulParticipant(py::handle adapter)
      : adapter_(share(py::reinterpret_borrow<py::object>(adapter))) {}

  detail::Entry capture(const SaveOptions& /*options*/) const override {
    return with_gil([&] { return value_of(adapter_->attr("state")(), {}); });
  }

  void stage(detail::Entry& saved, detail::Load& load) override {
    Value state = std::get<Value>(saved);
    open_object(state);
    take_attributes(state);
    fit(state, load);
    if (!load.wants_data()) return;
    load.read_now(LoadMode::direct, [&](const detail::TensorReplacer& read) {
      detail::replace_tensors(state, read);
    });
    add_trial(load, adapter_,
              with_gil([&] { return share(py::make_tuple(object_of(state, {}))); }));
  }

 private:
  // torch.save() pickles a Namespace or a dataclass whole, where its entry has a dict.
  void open_object(Value& state) const {
    const Object* const object = state.get_if<Object>();
    if (object == nullptr || !object->state.is<Map>()) return;
    const auto own = with_gil([&] { return adapter_->attr("class_name").cast<std::string>(); });
    if (object->name == own) state = Value(object->state);
  }

  // They are a record beside the state, and no part of it.
  void take_attributes(Value& state) const {
    Map* const entries = state.get_if<Map>();
    if (entries == nullptr || !entries->contains(detail::kAttributesKey)) return;
    with_gil([&] {
      adapter_->attr("saved_attributes") = object_of(entries->at(detail::kAttributesKey), {});
    });
    entries->erase(detail::kAttributesKey);
  }

  void fit(Value& state, detail::Load& load) const {
    const Value live = std::get<Value>(capture({}));
    if (load.keys_may_be_text) restore_integer_keys(state, live, {}, adapter_);
    if (live.is<Map>()) {
      const bool is_dict = with_gil([&] { return adapter_->attr("takes_new_keys").cast<bool>(); });
      // A dict with keys such as paths or enums is no Map, and an empty one lacks none of them.
      const Object* const other = state.get_if<Object>();
      if (!is_dict || other == nullptr || other->name != "dict" || !live.as<Map>().empty())
        fit_keys(state.as<Map>(), live.as<Map>(), {}, is_dict, load);
    }
    detail::follow_live_devices(state, live, load.homes);
    load.report.loaded.push_back(load.labelled(""));
  }

  Shared adapter_;
};

}  // namespace

std::unique_ptr<detail::Participant> stateful_participant(py::handle adapter) {
  return std::make_unique<StatefulParticipant>(adapter);
}

void add_trial(detail::Load& load, const Shared& adapter, const Shared& arguments) {
  const auto call = [adapter, label = load.labelled("")](const char* method, const Shared& given,
                                                         const char* failure) {
    return with_gil([&] {
      try {
        const py::object result = given ? adapter->attr(method)(**given) : adapter->attr(method)();
        return result.is_none() ? Value() : value_of(result, {});
      } catch (const py::error_already_set& error) {
        pass_on_signal(error);
        detail::raise({.code = Code::bad_value,
                       .message = failure + std::string(py::repr(error.value())),
                       .entry = label});
      }
    });
  };
  const auto confirm = [call, label = load.labelled("")] {
    Problems problems;
    const Value differences = call("confirm", nullptr, "cannot be read back: ");
    for (const Value& difference : differences.as<List>())
      problems.push_back({.code = Code::diverged,
                          .message = "did not keep its state: " + difference.as<std::string>(),
                          .entry = label});
    if (!problems.empty()) throw Error("", std::move(problems));
  };
  load.commits.emplace_back([adapter] { with_gil([&] { adapter->attr("is_loaded") = true; }); });
  load.trials.push_back(
      {[=] { call("apply", arguments, "refused its state: "); },
       [=] { call("undo", nullptr, "refused its old state, and may be partly loaded: "); },
       confirm});
}

}  // namespace optstate::python
