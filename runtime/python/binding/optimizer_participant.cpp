// Saving and loading a torch.optim.Optimizer.

#include <deque>

#include "device/scalars.hpp"
#include "formats/layouts/python_layout.hpp"
#include "pipeline/load/optimizer.hpp"
#include "python/binding/integer_keys.hpp"
#include "python/binding/participants.hpp"
#include "python/binding/scalar_forms.hpp"
#include "python/binding/schemas.hpp"
#include "schema/validate.hpp"
#include "schema/wire.hpp"

namespace optstate::python {
namespace {

using detail::LiveOptimizer;
using detail::StateTable;
using detail::Trail;

// Live state that breaks the rules is about to be replaced, so its faults do not count.
void read_live(const detail::TableRules& table, const Map& wire, detail::Record& out) {
  detail::Findings ignored;
  detail::Case unknown;
  detail::conform(table, wire, unknown, {}, {}, {.types_only = true}, ignored, out);
  out.in_doubt.clear();
}

std::vector<Map> with_numbers_on_host(const detail::TableRules& table, std::vector<Map> states) {
  detail::bring_scalars_to_host([&](const detail::TensorReplacer& replace) {
    for (const detail::FieldRules& field : table.fields) {
      if (field.spec.type > detail::FieldType::real) continue;
      for (Map& state : states) {
        if (Value* const value = state.find(field.wire.key))
          detail::replace_tensors(*value, replace);
      }
    }
  });
  return states;
}

class OptimizerParticipant final : public detail::Participant, detail::OptimizerReceiver {
 public:
  explicit OptimizerParticipant(py::handle adapter)
      : adapter_(share(py::reinterpret_borrow<py::object>(adapter))),
        schema_(schema_of_adapter(adapter)),
        live_(schema_) {
    live_.follows_kernel_options = true;
    live_.has_scheduler = adapter.attr("has_scheduler").cast<bool>();
    // A class's own load_state_dict() runs before live tensors are overwritten, and may read them.
    live_.lends_tensors = !adapter.attr("loads_itself").cast<bool>();
    const py::list tensors = adapter.attr("local_params");
    for (const py::handle listed : adapter.attr("names")) {
      std::vector<std::string>& names = names_.emplace_back();
      for (const py::handle name : listed) names.push_back(name.cast<std::string>());
      live_.params.push_back({names, tensor_of(tensors[live_.params.size()]), detail::kNoRow});
    }
    for (const py::handle listed : adapter.attr("members")) {
      LiveOptimizer::Group& group =
          live_.groups.emplace_back(LiveOptimizer::Group{{}, live_.rules().group.blank()});
      for (const py::handle member : listed) {
        LiveOptimizer::Param& param =
            live_.params.at(group.members.emplace_back(member.cast<std::size_t>()));
        param.group = std::min(param.group, live_.groups.size() - 1);
      }
    }
  }

  const Schema* schema() const override { return live_.schema; }
  bool answers_to(const std::string& kind) const override {
    return with_gil([&] { return adapter_->attr("wrapper_kinds").contains(py::bytes(kind)); });
  }
  detail::Split split() const override { return detail::split_of(*schema()); }
  NamedTensors tensors() const override { return detail::named_params(live_); }
  bool step_waits() const override {
    return with_gil([&] { return adapter_->attr("make_step_wait")().cast<bool>(); });
  }

  detail::Entry capture(const SaveOptions& options) const override {
    StateTable state = with_gil([&] { return read_table(); });
    state.kind = schema()->kind();
    state.version = schema()->version();
    for (std::size_t i = 0; i < live_.params.size(); ++i) {
      if (const std::size_t row = state.find(live_.params[i].names.front(), i);
          row != detail::kNoRow)
        detail::describe_row(live_.params[i], state, row);
    }
    if (state.has_device_params)
      detail::bring_scalars_to_host([&](const auto& replace) { replace_tensors(state, replace); });
    detail::require_loadable(state, live_);
    if (!options.groups) state.groups.clear();
    return state;
  }

  void stage(detail::Entry& saved, detail::Load& load) override {
    load_ = &load;
    if (auto& state = std::get<StateTable>(saved); answers_to(state.kind)) {
      state.kind.clear();
      state.version = 0;
    }
    with_gil([&] { read_live_state(); });
    planned_ = Tuple{List(), List(live_.params.size()), Map()};
    detail::stage_optimizer(std::get<StateTable>(saved), live_, *this, load);
    if (!load.wants_data()) return;
    detail::naming_action("", [&] {
      add_trial(load, adapter_,
                with_gil([&] { return share(object_of(std::move(planned_), {})); }));
    });
    load.hooks.emplace_back([adapter = adapter_](const LoadReport&) {
      with_gil([&] { adapter->attr("run_post_hooks")(); });
    });
  }

 private:
  StateTable read_table() const {
    const py::object plain = adapter_->attr("plain_state")();
    if (plain.is_none()) return state_of_envelope(adapter_->attr("state_dict")());
    const py::list options = py::tuple(plain)[0];
    const py::list states = py::tuple(plain)[1];
    StateTable state;
    state.reserve(live_.params.size(), live_.rules().state.fields.size());
    for (const LiveOptimizer::Param& param : live_.params) {
      const std::size_t row = state.add_row(param.names.front());
      if (!states[row].is_none()) read_row(states[row], state, row);
    }
    for (const LiveOptimizer::Group& group : live_.groups) {
      const std::size_t number = state.groups.size();
      state.groups.push_back(
          {group.members, value_of(options[number], Trail("param_groups") / number).as<Map>()});
    }
    return state;
  }

  void read_live_state() {
    const detail::SchemaRules& rules = live_.rules();
    const py::tuple current = adapter_->attr("current")();
    live_options_ = value_of(current[0], Trail("param_groups")).as<List>();
    for (std::size_t i = 0; i < live_.groups.size(); ++i)
      read_live(rules.group, live_options_.at(i).as<Map>(),
                live_.groups[i].options = rules.group.blank());
    const py::list states = current[1];
    live_states_.assign(live_.params.size(), Map());
    for (std::size_t i = 0; i < live_.params.size(); ++i) {
      if (!states[i].is_none())
        live_states_[i] =
            std::move(value_of(states[i], Trail(live_.params[i].names.front())).as<Map>());
    }
    read_live(rules.global, value_of(current[2], Trail("global")).as<Map>(),
              live_.global = rules.global.blank());
    if (std::ranges::any_of(live_.params, [](const auto& param) { return !param.tensor.is_cpu(); }))
      readable_states_ = with_numbers_on_host(rules.state, live_states_);
    live_.read_state = [this](const at::Tensor& /*param*/, std::size_t i, detail::Record& out) {
      const Map& state = (readable_states_.empty() ? live_states_ : readable_states_)[i];
      if (!state.empty()) read_live(live_.rules().state, state, out);
    };
  }

  void edit(StateTable& saved) override {
    if (load_->keys_may_be_text && live_.rules().hooks.is_stand_in) restore_keys_of(saved);
    if (with_gil([&] { return adapter_->attr("has_pre_hooks").cast<bool>(); }))
      run_pre_hooks(saved, *load_);
    if (saved.kind.empty() && live_.rules().hooks.is_stand_in) require_own_options(saved, *load_);
  }

  void restore_keys_of(StateTable& saved) const {
    for (std::size_t i = 0; i < live_.params.size(); ++i) {
      const std::size_t row = saved.find(live_.params[i].names.front(), i);
      if (row == detail::kNoRow) continue;
      Value state = saved.state(row);
      restore_integer_keys(state, live_states_[i], Trail(saved.name(row)), adapter_);
      saved.set_state(row, std::move(state.as<Map>()));
    }
  }

  void take_group(std::size_t group, detail::Record& record, const Map* saved) override {
    if (!load_->wants_data()) return;
    Map options = detail::to_wire(live_.rules().group, record);
    drop_unknown_options(options, group, *load_);
    if (saved != nullptr)
      restore_forms(options, *saved, live_options_[group].as<Map>(), group, *load_);
    planned_[0].as<List>().emplace_back(std::move(options));
  }

  void take_global(detail::Record& global) override {
    Map wire = detail::to_wire(live_.rules().global, global);
    // The class may keep a field in its groups, for want of a better place.
    for (const detail::FieldRules& field : live_.rules().global.fields) {
      const std::string& key = field.wire.key;
      if (!wire.contains(key) || live_options_.empty() ||
          !live_options_[0].as<Map>().contains(key) || !live_.groups[0].options.extra.contains(key))
        continue;
      for (Value& options : planned_[0].as<List>()) options.as<Map>()[key] = wire.at(key);
      wire.erase(key);
    }
    planned_[2] = std::move(wire);
  }

  void take_state(std::size_t i, detail::Record& record, const detail::Cells& saved) override {
    const detail::TableRules& table = live_.rules().state;
    Map wire;
    if (!record.empty()) {
      wire = detail::to_wire(table, record, {.python_forms = true});
      const LiveOptimizer::Param& param = live_.params[i];
      restore_scalars(table, wire, saved, live_.lends_tensors ? &live_states_[i] : nullptr, param,
                      planned_[0].as<List>()[param.group].as<Map>(), *load_);
    } else if (table.fields.empty()) {
      for (std::size_t cell = 0; cell < saved.size(); ++cell) wire.insert(saved.key(cell), None());
    }
    planned_[1].as<List>()[i] = std::move(wire);
  }

  void run_pre_hooks(StateTable& state, detail::Load& load) const {
    detail::map_tensors_of(state, load);
    edit_in_python(state, [&](const py::object& envelope) {
      return adapter_->attr("run_pre_hooks")(envelope);
    });
  }

  // With no kind in the file and no schema here, only the options can show another class.
  void require_own_options(const StateTable& state, detail::Load& load) const {
    const Value keys = with_gil([&] { return value_of(adapter_->attr("required_options")(), {}); });
    for (const Value& key : keys.as<List>()) {
      if (state.groups.empty() || state.groups.front().options.contains(key.as<std::string>()))
        continue;
      load.add({.code = Code::wrong_optimizer,
                .message = c10::str("it lacks the option ", key, " of ", schema()->kind())});
    }
  }

  // An option that this PyTorch's class lacks must have the value that it stands for.
  void drop_unknown_options(Map& options, std::size_t group, detail::Load& load) const {
    for (const detail::FieldRules& field : detail::rules_of(*schema()).group.fields) {
      const Value* const value = options.find(field.wire.key);
      const bool is_made_by_step =
          field.spec.counter || field.spec.optional || field.init || !field.fallback;
      if (value == nullptr || is_made_by_step ||
          live_options_.at(group).as<Map>().contains(field.wire.key))
        continue;
      if (!field.spec.hint && field.fallback && *value != *field.fallback) {
        load.add({.code = Code::unsupported,
                  .path = {"param_groups", group, field.wire.key},
                  .message = "is " + to_string(*value) + ", but this class has no such option"});
      }
      options.erase(field.wire.key);
    }
  }

  Shared adapter_;
  std::deque<std::vector<std::string>> names_;
  Schema schema_;
  LiveOptimizer live_;
  List live_options_;
  std::vector<Map> live_states_;
  std::vector<Map> readable_states_;  // Empty if those need no device.
  detail::Load* load_ = nullptr;
  Tuple planned_;  // The arguments of the adapter's apply().
};

}  // namespace

std::unique_ptr<detail::Participant> optimizer_participant(py::handle adapter) {
  return std::make_unique<OptimizerParticipant>(adapter);
}

}  // namespace optstate::python
