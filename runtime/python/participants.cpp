#include "python/participants.hpp"

#include "load/module_participant.hpp"
#include "load/unmatched.hpp"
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

class StatefulParticipant final : public detail::Participant {
 public:
  explicit StatefulParticipant(py::handle adapter)
      : adapter_(share(py::reinterpret_borrow<py::object>(adapter))),
        has_fixed_keys_(adapter.attr("has_fixed_keys").cast<bool>()) {}

  detail::Entry capture(const SaveOptions& /*options*/) const override {
    return with_gil([&] { return value_of(adapter_->attr("state")(), {}); });
  }

  void stage(detail::Entry& saved, detail::Load& load) override {
    Value state = std::get<Value>(saved);
    const Value live = std::get<Value>(capture({}));
    if (live.is<Map>() && !state.is<Map>()) state.as<Map>();  // Throws, with both types.
    if (has_fixed_keys_ && live.is<Map>()) fit_keys(state.as<Map>(), live.as<Map>(), load);
    load.report.loaded.push_back(load.labelled(""));
    if (!load.wants_data()) return;
    load.read_now(LoadMode::direct, [&](const detail::TensorReplacer& read) {
      detail::replace_tensors(state, read);
    });
    add_trial(load, adapter_,
              with_gil([&] { return share(py::make_tuple(object_of(state, {}))); }));
  }

 private:
  // Most load_state_dict() methods take any keys, and so the state of another class.
  static void fit_keys(Map& state, const Map& live, detail::Load& load) {
    const std::vector<std::string> unexpected = keys_only_in(state, live);
    detail::report_unmatched(keys_only_in(live, state), unexpected, {}, "its state_dict()",
                             /*suggest=*/false, load);
    for (const std::string& key : unexpected) state.erase(key);
    for (const auto& [key, value] : live) state.insert(key, value);
  }

  Shared adapter_;
  bool has_fixed_keys_;
};

}  // namespace

std::unique_ptr<detail::Participant> module_participant(py::handle adapter) {
  NamedTensors tensors;
  for (const auto& [name, tensor] : adapter.attr("tensors").cast<py::dict>())
    tensors.items.emplace_back(name.cast<std::string>(), tensor_of(tensor));
  return std::make_unique<detail::ModuleParticipant>([tensors] { return tensors; });
}

std::unique_ptr<detail::Participant> stateful_participant(py::handle adapter) {
  return std::make_unique<StatefulParticipant>(adapter);
}

void add_trial(detail::Load& load, const Shared& adapter, const Shared& arguments) {
  load.trials.emplace_back([adapter, arguments, label = load.labelled("")](detail::Commit& undo) {
    undo = [adapter] { with_gil([&] { adapter->attr("undo")(); }); };
    with_gil([&] {
      try {
        adapter->attr("apply")(**arguments);
      } catch (const py::error_already_set& error) {
        if (!error.matches(PyExc_Exception)) throw;
        detail::raise({.code = Code::bad_value,
                       .message = "refused its state: " + std::string(py::repr(error.value())),
                       .entry = label});
      }
    });
  });
}

}  // namespace optstate::python
