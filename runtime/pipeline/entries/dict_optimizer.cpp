#include "pipeline/entries/dict_optimizer.hpp"

#include "device/scalars.hpp"
#include "formats/layouts/python_layout.hpp"
#include "pipeline/entries/integer_keys.hpp"
#include "pipeline/entries/scalar_forms.hpp"
#include "pipeline/load/optimizer.hpp"
#include "pipeline/load/wrapper.hpp"
#include "schema/validate.hpp"
#include "schema/wire.hpp"
#include "schema/wrapping.hpp"

namespace optstate::detail {
namespace {

// The parameters' names, if some of the state is kept by position.
constexpr const char* kOrderKey = "optstate_order";

// Live state that breaks the rules is about to be replaced, so its faults do not count.
void read_live(const TableRules& table, const Map& wire, Record& out) {
  Findings ignored;
  Case unknown;
  conform(table, wire, unknown, {}, {}, {.types_only = true}, ignored, out);
  out.in_doubt.clear();
}

std::vector<Map> with_numbers_on_host(const TableRules& table, std::vector<Map> states) {
  bring_scalars_to_host([&](const TensorReplacer& replace) {
    for (const FieldRules& field : table.fields) {
      if (field.spec.type > FieldType::real) continue;
      for (Map& state : states) {
        if (Value* const value = state.find(field.wire.key)) replace_tensors(*value, replace);
      }
    }
  });
  return states;
}

void require_saved_order(const Value& saved, const LiveOptimizer& live, Load& load) {
  if (saved.is<None>()) return;
  std::vector<std::string> before;
  for (const Value& name : saved.as<List>()) before.push_back(name.as<std::string>());
  std::vector<std::string> now;
  for (const LiveOptimizer::Param& param : live.params) now.push_back(param.names.front());
  if (before != now && std::set(before.begin(), before.end()) == std::set(now.begin(), now.end()))
    load.add({.code = Code::wrong_groups,
              .message =
                  "some of it is kept by position, so the parameters must be in the saved order"});
}

// A class with no schema may keep a counter for all parameters under its first one.
void require_same_first_param(const StateTable& saved, const LiveOptimizer& live, Load& load) {
  if (saved.size() < 2 || live.params.empty() || load.options.allow_regrouping ||
      !saved.has_membership || saved.find(live.params.front().names.front()) == 0 ||
      saved.find(live.params.front().names.front()) == kNoRow)
    return;
  const Cells first = saved.cells(0);
  for (std::size_t i = 0; i < first.size(); ++i) {
    bool is_alone = first.key(i).is_name() && !number_of(first.value(i)).is<None>();
    for (std::size_t row = 1; row < saved.size() && is_alone; ++row)
      is_alone = saved.cells(row).find(first.key(i).name()) == nullptr;
    if (!is_alone) continue;
    return load.add({.code = Code::wrong_groups,
                     .path = (Trail(saved.name(0)) / first.key(i)).path(),
                     .message = "is kept under the first parameter alone, and may count for all; "
                                "put that parameter first, or set allow_regrouping"});
  }
}

class DictReceiver final : public OptimizerReceiver {
 public:
  DictReceiver(const LiveOptimizer& live, const OptimizerPlan& plan, Load& load)
      : live_(live), plan_(plan), load_(load), states_(live.params.size()) {}

  Tuple result() && {
    Tuple all{std::move(options_), None(), std::move(wide_)};
    all[1] = std::move(states_);  // A list in braces would copy them.
    return all;
  }

 private:
  void edit(StateTable& saved) override {
    const bool is_unruled = live_.rules().hooks.is_stand_in;
    if (load_.keys_may_be_text && is_unruled) restore_keys_of(saved);
    if (plan_.edit) {
      map_tensors_of(saved, load_);
      plan_.edit(saved);
    }
    require_saved_order(take_from_envelope(saved, kOrderKey), live_, load_);
    if (is_unruled) require_same_first_param(saved, live_, load_);
    if (saved.kind.empty() && is_unruled) require_own_options(saved);
  }

  void restore_keys_of(StateTable& saved) const {
    for (std::size_t i = 0; i < live_.params.size(); ++i) {
      const std::size_t row = saved.find(live_.params[i].names.front(), i);
      if (row == kNoRow) continue;
      Value state = saved.state(row);
      restore_integer_keys(state, plan_.states[i], Trail(saved.name(row)), load_);
      saved.set_state(row, std::move(state.as<Map>()));
    }
  }

  void take_group(std::size_t group, Record& record, const Map* saved) override {
    if (!load_.wants_data()) return;
    drop_unknown_options(record, group);
    Map options = to_wire(live_.rules().group, record);
    if (saved != nullptr)
      restore_forms(options, *saved, plan_.options[group].as<Map>(), group, load_);
    kernels_.emplace_back(options);
    options_.emplace_back(std::move(options));
  }

  void take_global(Record& global) override {
    Map wire = to_wire(live_.rules().global, global);
    // The class may keep a field in its groups, for want of a better place.
    for (const FieldRules& field : live_.rules().global.fields) {
      const std::string& key = field.wire.key;
      if (!wire.contains(key) || field.spec.setting || plan_.options.empty() ||
          !plan_.options[0].as<Map>().contains(key) || !live_.groups[0].options.extra.contains(key))
        continue;
      for (Value& options : options_) options.as<Map>()[key] = wire.at(key);
      wire.erase(key);
    }
    wide_ = std::move(wire);
  }

  void take_state(std::size_t i, Record& record, const Cells& saved) override {
    const TableRules& table = live_.rules().state;
    Map wire;
    if (!record.empty()) {
      wire = to_wire(table, record, {.python_forms = true});
      const LiveOptimizer::Param& param = live_.params[i];
      restore_scalars(table, wire, saved, live_.lends_tensors ? &plan_.states[i] : nullptr, param,
                      kernels_[param.group], load_);
    } else if (table.fields.empty()) {
      for (std::size_t cell = 0; cell < saved.size(); ++cell) wire.insert(saved.key(cell), None());
    }
    states_[i] = std::move(wire);
  }

  // With no kind in the file and no schema here, only the options can show another class.
  void require_own_options(const StateTable& state) const {
    for (const std::string& key : plan_.required_options) {
      if (state.groups.empty() || state.groups.front().options.contains(key)) continue;
      load_.add(
          {.code = Code::wrong_optimizer,
           .message = c10::str("it lacks the option ", Value(key), " of ", live_.schema->kind())});
    }
  }

  // An option that this PyTorch's class lacks must have the value that it stands for.
  void drop_unknown_options(Record& options, std::size_t group) const {
    for (const FieldRules& field : live_.rules().group.fields) {
      std::optional<Value>& value = options[field.slot];
      const bool is_made_by_step =
          field.spec.counter || field.spec.optional || field.init || !field.fallback;
      if (!value || is_made_by_step || plan_.options.at(group).as<Map>().contains(field.wire.key))
        continue;
      if (!field.spec.hint && field.fallback && *value != *field.fallback) {
        load_.add({.code = Code::unsupported,
                   .path = {"param_groups", group, field.wire.key},
                   .message = "is " + to_string(*value) + ", but this class has no such option"});
      }
      value.reset();
    }
  }

  const LiveOptimizer& live_;
  const OptimizerPlan& plan_;
  Load& load_;
  List options_;
  std::vector<KernelOptions> kernels_;
  List states_;
  Map wide_;
};

}  // namespace

DictOptimizer::DictOptimizer(Schema schema) : schema_(std::move(schema)), live_(schema_) {
  live_.follows_kernel_options = true;
}

void DictOptimizer::add_param(ParamNames names, at::Tensor tensor) {
  live_.params.push_back({names_.emplace_back(std::move(names)), std::move(tensor), kNoRow});
}

void DictOptimizer::add_group(std::vector<std::size_t> members) {
  for (const std::size_t member : members)
    live_.params.at(member).group = std::min(live_.params.at(member).group, live_.groups.size());
  live_.groups.push_back({std::move(members), live_.rules().group.blank()});
}

void DictOptimizer::describe(Description& about) const {
  about.schema = &schema_;
  about.visit_params = [&params = live_.params](const auto& visit) {
    for (const LiveOptimizer::Param& param : params) {
      prefetch(ahead_of(param, params).tensor);
      visit(param.tensor);
    }
  };
  about.has_wrapped_names = std::ranges::any_of(names_, [](const auto& names) {
    return !names.empty() && has_wrapper_segment(names.front());
  });
  if (!about.has_wrapped_names &&
      std::ranges::none_of(names_, [](const auto& names) { return names.empty(); }))
    return;
  for (std::size_t i = 0; i < names_.size(); ++i)
    about.to_name.emplace_back(live_.params[i].tensor,
                               std::vector(names_[i].begin(), names_[i].end()));
}

DictOptimizer& DictOptimizer::add_inner(Schema schema, bool shares_state) {
  shares_state_ = shares_state;
  return *(inner_ = std::make_unique<DictOptimizer>(std::move(schema)));
}

StateTable DictOptimizer::checked(StateTable state, const SaveOptions& options) const {
  if (!inner_) return checked_alone(std::move(state), options);
  StateTable inner = from_python(std::move(take_from_envelope(state, kInnerKey).as<Map>()));
  if (shares_state_) {
    const Map settings = std::move(state.global);
    state = std::move(inner);
    inner = take_undeclared(state, live_.rules());
    for (const auto& [key, value] : settings) state.global[key] = value;
  }
  state = checked_alone(std::move(state), options);
  detail::add_inner(state, inner_->checked(std::move(inner), options));
  return state;
}

StateTable DictOptimizer::checked_alone(StateTable state, const SaveOptions& options) const {
  state.kind = schema_.kind();
  state.version = schema_.version();
  // Each rank has an order of its own.
  if (options.ranks != nullptr && options.ranks->size() > 1) take_from_envelope(state, kOrderKey);
  for (std::size_t i = 0; i < live_.params.size(); ++i) {
    prefetch(ahead_of(live_.params[i], live_.params).tensor);
    if (const std::size_t row = state.find(live_.params[i].names.front(), i); row != kNoRow)
      describe_row(live_.params[i], state, row);
  }
  if (state.has_device_params)
    bring_scalars_to_host([&](const auto& replace) { replace_tensors(state, replace); });
  require_loadable(state, live_);
  if (!options.groups) state.groups.clear();
  return state;
}

Tuple DictOptimizer::plan(StateTable& saved, const OptimizerPlan& plan, Load& load) {
  if (load.current().member->answers_to(saved.kind)) {
    saved.kind.clear();
    saved.version = 0;
  }
  if (!inner_) return plan_alone(saved, plan, load);
  Tuple result;
  Tuple inner_result;
  OptimizerPlan own = plan;
  for (Value& options : own.options)
    options = declared_among(options.as<Map>(), live_.rules().group);
  stage_wrapper(
      saved, schema_, inner_->schema_, load,
      [&](StateTable& part) { inner_result = inner_->plan(part, *plan.inner, load); },
      [&](StateTable& part) { result = plan_alone(part, own, load); });
  result.emplace_back(std::move(inner_result));
  return result;
}

Tuple DictOptimizer::plan_alone(StateTable& saved, const OptimizerPlan& plan, Load& load) {
  const SchemaRules& rules = live_.rules();
  for (std::size_t i = 0; i < live_.groups.size(); ++i)
    read_live(rules.group, plan.options.at(i).as<Map>(), live_.groups[i].options);
  read_live(rules.global, plan.wide, live_.global);
  std::vector<Map> readable;  // Empty if the states need no device.
  if (std::ranges::any_of(live_.params, [](const auto& param) { return !param.tensor.is_cpu(); }))
    readable = with_numbers_on_host(rules.state, plan.states);
  live_.read_state = [&](const at::Tensor& /*param*/, std::size_t i, Record& out) {
    const Map& state = (readable.empty() ? plan.states : readable)[i];
    if (!state.empty()) read_live(rules.state, state, out);
  };
  live_.lends_tensors = !plan.loads_itself;
  DictReceiver receiver(live_, plan, load);
  stage_optimizer(saved, live_, receiver, load);
  return std::move(receiver).result();
}

}  // namespace optstate::detail
