// Saving and loading a libtorch optimizer.
#include "libtorch/keyed_optimizer.hpp"
#include "pipeline/load/wrapper.hpp"
#include "schema/wire.hpp"
#include "schema/wrapping.hpp"

namespace optstate::detail {
namespace {

StateTable table_of_live(const LiveOptimizer& live) {
  const SchemaRules& rules = live.rules();
  StateTable state;
  state.kind = live.schema->kind();
  state.version = live.schema->version();
  state.global = to_wire(rules.global, Record(live.global));
  for (const LiveOptimizer::Group& group : live.groups)
    state.groups.push_back({group.members, to_wire(rules.group, Record(group.options))});
  const std::unique_ptr<Cases> cases =
      live.creates_missing_fields && rules.state.has_conditions ? live.cases() : nullptr;
  state.reserve(live.params.size(), rules.state.fields.size());
  Record record = rules.state.blank();
  for (const LiveOptimizer::Param& param : live.params) {
    const std::size_t row = state.add_row(param.names.front());
    prefetch(ahead_of(param, live.params).tensor);
    describe_row(param, state, row);
    record.clear();
    live.read_state(param.tensor, row, record);
    if (record.empty()) continue;
    to_row(rules.state, record, state, row,
           {.pending = cases ? &cases->of(param.group, info_of(param.tensor), param.names.data())
                             : nullptr});
  }
  return state;
}

void run_hook(const std::function<void(StateDict&)>& hook, StateTable& state) {
  StateDict edited = state_dict_of(state);
  hook(edited);
  state = table_of(std::move(edited));
}

}  // namespace

class KeyedOptimizer::Receiver final : public OptimizerReceiver {
 public:
  Receiver(KeyedOptimizer& keyed, const LiveOptimizer& live, Load& load)
      : keyed_(keyed),
        optimizer_(keyed.optimizer_),
        live_(live),
        load_(load),
        replaced_(live.params.size()) {}

  void edit(StateTable& saved) override {
    for (const Keyed::Hooks& hooks : keyed_.hooks_) {
      if (!hooks.before_load) continue;
      map_tensors_of(saved, load_);
      run_hook(hooks.before_load, saved);
    }
  }

  void take_group(std::size_t group, Record& options, const Map* /*saved*/) override {
    KeptOptions kept = keyed_.options_to_keep(options);
    if (load_.problem_count() > 0) return;
    if (keyed_.kept_.size() <= group) keyed_.kept_.resize(group + 1);
    load_.commits.push_back(assignment(keyed_.kept_[group], std::move(kept)));
    load_.commits.push_back(
        keyed_.adapter_->stage_options(optimizer_.param_groups()[group].options(), options));
  }

  void take_global(Record& global) override {
    load_.commits.push_back(assignment(keyed_.extra_global_, std::move(global.extra)));
    load_.commits.push_back(keyed_.adapter_->stage_global(optimizer_, global));
    staged_->reserve(live_.params.size());
  }

  void take_state(std::size_t param, Record& state, const Cells& /*saved*/) override {
    replaced_[param] = true;
    if (!state.empty()) staged_->emplace(key_of(param), keyed_.adapter_->make_state(state));
  }

  void finish() {
    // An empty slot is one that the commit fills with the live state.
    for (std::size_t param = 0; param < replaced_.size(); ++param) {
      if (!replaced_[param] && optimizer_.state().count(key_of(param)) > 0)
        staged_->emplace(key_of(param), nullptr);
    }
    load_.commits.emplace_back([&states = optimizer_.state(), staged = staged_] {
      for (auto& [key, state] : *staged) {
        if (state == nullptr) state = std::move(states.find(key)->second);
      }
      states.swap(*staged);
    });
  }

 private:
  using States =
      std::remove_reference_t<decltype(std::declval<torch::optim::Optimizer&>().state())>;

  void* key_of(std::size_t param) const { return live_.params[param].tensor.unsafeGetTensorImpl(); }

  KeyedOptimizer& keyed_;
  torch::optim::Optimizer& optimizer_;
  const LiveOptimizer& live_;
  Load& load_;
  std::vector<bool> replaced_;
  std::shared_ptr<States> staged_ = std::make_shared<States>();
};

std::vector<at::Tensor> KeyedOptimizer::params() const {
  std::vector<at::Tensor> all;
  ska::flat_hash_set<const void*> seen;
  for (const torch::optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
    for (const at::Tensor& param : group.params()) {
      if (seen.insert(param.unsafeGetTensorImpl()).second) all.push_back(param);
    }
  }
  return all;
}

void KeyedOptimizer::visit_params(const std::function<void(const at::Tensor&)>& visit) const {
  for (const torch::optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
    for (const at::Tensor& param : group.params()) {
      prefetch(ahead_of(param, group.params()));
      visit(param);
    }
  }
}

void KeyedOptimizer::watch_steps() {
  for (const torch::optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
    for (const at::Tensor& param : group.params()) steps_.watch(param);
  }
}

Description KeyedOptimizer::glance() {
  const auto numbered = [this] {
    NamedTensors named;
    for (const at::Tensor& param : params()) named.items.emplace_back("", param);
    return named;
  };
  Description about{.role = Role::optimizer,
                    .tensors = numbered,
                    .visit_params = std::bind_front(&KeyedOptimizer::visit_params, this)};
  if (!takes_names_) about.tensors = [this] { return tensors(); };
  return about;
}

Description KeyedOptimizer::describe() {
  steps_.mark_used_gradients();
  Description about{.role = Role::optimizer,
                    .tensors = [this] { return tensors(); },
                    .visit_params = std::bind_front(&KeyedOptimizer::visit_params, this),
                    .schema = schema()};
  for (const at::Tensor& param : takes_names_ ? params() : std::vector<at::Tensor>())
    about.to_name.emplace_back(param, std::vector<std::string>());
  return about;
}

Description KeyedOptimizer::take_names(const std::vector<std::vector<std::string>>& names) {
  Description about = describe();
  NamedTensors named;
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (names[i].empty())
      fail(Code::missing,
           "an optimizer's parameters have no names; add their module too, or use keyed()");
    named.items.emplace_back(names[i].front(), about.to_name.at(i).first);
  }
  use_names(named);
  about.to_name.clear();
  return about;
}

Entry KeyedOptimizer::capture(const SaveOptions& options) {
  for (const Keyed::Hooks& hooks : hooks_) {
    if (hooks.before_save) hooks.before_save();
  }
  const LiveOptimizer live = this->live();
  StateTable state = table_of_live(live);
  for (const Keyed::Hooks& hooks : hooks_) {
    if (hooks.after_save) run_hook(hooks.after_save, state);
  }
  require_loadable(state, live);
  if (!options.groups) state.groups.clear();
  if (inner_) add_inner(state, std::get<StateTable>(inner().capture(options)));
  return state;
}

bool KeyedOptimizer::read_directly(const Schema& wanted, RecordSink& sink) const {
  if (!hooks_.empty() || &rules_of(wanted).spec != &rules_of(*schema()).spec) return false;
  LiveOptimizer live = this->live();
  if (!live.ungrouped.empty()) return false;
  sink.start(live.global, live.params.size(), /*has_membership=*/true);
  for (LiveOptimizer::Group& group : live.groups) {
    std::vector<std::string> names;
    names.reserve(group.members.size());
    for (const std::size_t member : group.members)
      names.push_back(live.params[member].names.front());
    sink.add_group(std::move(names), group.options);
  }
  Record record = live.rules().state.blank();
  for (const LiveOptimizer::Param& param : live.params) {
    record.clear();
    live.read_state(param.tensor, 0, record);
    if (!record.empty()) sink.add_state(param.names.front(), record);
  }
  return true;
}

void KeyedOptimizer::plan(Entry& saved, Load& load) {
  if (!inner_) return plan_alone(std::get<StateTable>(saved), load);
  const auto stage_inner = [&](StateTable& part) {
    for (StateTable::Group& group : part.groups) {
      for (const auto& option : declared_among(group.options, rules_of(*schema()).group)) {
        if (!inner_->declares_option(option.first)) group.options.erase(option.first);
      }
    }
    Entry entry = std::move(part);
    inner().plan(entry, load);
  };
  stage_wrapper(std::get<StateTable>(saved), *schema(), *inner_->schema(), load, stage_inner,
                [&](StateTable& part) { plan_alone(part, load); });
}

void KeyedOptimizer::plan_alone(StateTable& saved, Load& load) {
  const LiveOptimizer live = this->live();
  Receiver receiver(*this, live, load);
  stage_optimizer(saved, live, receiver, load);
  if (load.wants_data()) receiver.finish();
}

void KeyedOptimizer::finish(const LoadReport& report) {
  steps_.forget_changes();
  for (const Keyed::Hooks& hooks : hooks_) {
    if (hooks.after_load) hooks.after_load(report);
  }
}

}  // namespace optstate::detail
