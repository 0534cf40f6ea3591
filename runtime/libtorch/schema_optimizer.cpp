#include <ATen/core/grad_mode.h>

#include "libtorch/keyed_optimizer.hpp"
#include "optstate/detail/schema_optimizer.hpp"
#include "schema/initial.hpp"
#include "schema/validate.hpp"
#include "schema/wire.hpp"

namespace optstate::detail {

double GroupOptions::get_lr() const {
  if (inner != nullptr) return inner->param_groups().at(group).options().get_lr();
  const double* const own = const_cast<GroupOptions&>(*this).lr();
  if (own == nullptr) fail(Code::usage, "this optimizer's options have no number named lr");
  return *own;
}

void GroupOptions::set_lr(double new_lr) {
  get_lr();  // It throws if there is none.
  if (inner != nullptr) inner->param_groups().at(group).options().set_lr(new_lr);
  if (double* const own = lr()) *own = new_lr;
}

SchemaOptimizer::SchemaOptimizer(std::unique_ptr<GroupOptions> defaults)
    : Optimizer(std::vector<torch::optim::OptimizerParamGroup>(), std::move(defaults)) {}

void SchemaOptimizer::wrap(std::shared_ptr<torch::optim::Optimizer> inner,
                           const std::optional<Binding>& binding) {
  if (inner == nullptr) fail(Code::usage, "a wrapper's inner optimizer is null");
  inner_adapter_ =
      Access::implementation(binding ? keyed(*inner, {}, *binding) : keyed(*inner, {})).adapter();
  if (const auto* named = dynamic_cast<const SchemaOptimizer*>(inner.get())) names_ = named->names_;
  inner_ = std::move(inner);
  static_cast<GroupOptions&>(defaults()).inner = inner_.get();
}

at::Tensor SchemaOptimizer::begin_step(const LossClosure& closure) {
  if (inner_ == nullptr) {
    const at::AutoGradMode gradients(true);
    return closure ? closure() : at::Tensor();
  }
  if (inner_->param_groups().size() != param_groups_.size())
    fail(Code::usage,
         "the wrapper and the optimizer inside it have different groups; add each group to both");
  finish_overlapped_copies();
  return inner_->step(closure);
}

void SchemaOptimizer::add_names(const NamedTensors& named) {
  for (const auto& [name, tensor] : named.items)
    names_.try_emplace(tensor.unsafeGetTensorImpl(), Weak(tensor.getIntrusivePtr()), name);
}

const std::string* SchemaOptimizer::find_name(const at::Tensor& param) const {
  const auto found = names_.find(param.unsafeGetTensorImpl());
  return found == names_.end() ? nullptr : &found->second.second;
}

const std::string& SchemaOptimizer::name_of(const at::Tensor& param) const {
  if (const std::string* name = find_name(param)) return *name;
  fail(Code::usage,
       "has no name, which the schema's rules read; construct the optimizer from "
       "named_parameters()");
}

std::vector<at::Tensor> SchemaOptimizer::distinct_tensors(const NamedTensors& named) {
  std::vector<at::Tensor> tensors;
  ska::flat_hash_set<const void*> seen;
  for (const auto& [name, tensor] : named.items) {
    if (tensor.defined() && seen.insert(tensor.unsafeGetTensorImpl()).second)
      tensors.push_back(tensor);
  }
  return tensors;
}

Record SchemaOptimizer::initial_global(const Schema& schema, const Record& first_options) {
  Record global = rules_of(schema).global.blank();
  const Seen options(first_options);
  Case in(nullptr, &options);
  naming_action(c10::str("cannot set up ", schema.kind()),
                [&] { complete(rules_of(schema).global, global, {&in}, {}, /*is_new=*/true); });
  return global;
}

void SchemaOptimizer::throw_no_update_rule() {
  fail(Code::usage, "an optstate::Optimizer must override update() or step()");
}

void SchemaOptimizer::add_group(std::vector<at::Tensor> params,
                                std::unique_ptr<GroupOptions> options) {
  const Schema& schema = adapter()->schema();
  const std::size_t group = param_groups_.size();
  naming_action(c10::str("cannot set up ", schema.kind()), [&] {
    const SchemaRules& rules = rules_of(schema);
    Record given = rules.group.blank();
    Record global = rules.global.blank();
    adapter()->read_options(*options, given);
    adapter()->read_global(*this, global);
    if (initialize_options(rules, given, global)) {
      Record initialized = given;
      adapter()->stage_options(*options, initialized)();
    }
    require_fit_params(schema, global,
                       checked_options(schema, to_wire(rules.group, given), global, group), group,
                       params, [&](const at::Tensor& param) { return find_name(param); });
    end_sweep();
    options->inner = inner_.get();
    append_group(*this, std::move(params), std::move(options));
    if (!rules.spec.eager) return;
    for (const at::Tensor& param : param_groups_.back().params()) completed_state(param, group);
  });
}

// Null if `old` lacks nothing.
std::unique_ptr<torch::optim::OptimizerParamState> SchemaOptimizer::made_state(
    const at::Tensor& param, std::size_t group, const torch::optim::OptimizerParamState* old) {
  const std::shared_ptr<const Adapter> typed = adapter();
  const SchemaRules& rules = rules_of(typed->schema());
  Record global = rules.global.blank();
  Record options = rules.group.blank();
  Record record = rules.state.blank();
  typed->read_global(*this, global);
  typed->read_options(param_groups_.at(group).options(), options);
  if (old != nullptr) typed->read_state(*old, record);
  const Record before = record;
  const Seen seen_global(global);
  const Seen seen_options(options);
  Case in(&seen_global, &seen_options, info_of(param),
          rules.uses_totals ? totals_at(param) : Totals());
  in.named(rules.uses_names ? &name_of(param) : nullptr);
  if (!complete(rules.state, record, {&in}, param, old == nullptr) && old != nullptr)
    return nullptr;
  if (old != nullptr && rules.state.needs_initialize) {
    // initialize() sees only new state, and what has become due is taken from that.
    Record fresh = rules.state.blank();
    typed->read_state(*made_state(param, group, nullptr), fresh);
    for (const FieldRules& field : rules.state.fields) {
      if (!before[field.slot] && record[field.slot] &&
          (field.spec.initialize || field.table.needs_initialize))
        record[field.slot] = fresh[field.slot];
    }
  }
  std::unique_ptr<torch::optim::OptimizerParamState> state = typed->make_state(record);
  if (old == nullptr) initialize_state(param, group, *state);
  return state;
}

torch::optim::OptimizerParamState& SchemaOptimizer::completed_state(const at::Tensor& param,
                                                                    std::size_t group) {
  const auto found = state_.find(param.unsafeGetTensorImpl());
  try {
    auto state = made_state(param, group, found == state_.end() ? nullptr : found->second.get());
    return state ? *(state_[param.unsafeGetTensorImpl()] = std::move(state)) : *found->second;
  } catch (const Error& error) {
    const std::vector<at::Tensor>& members = param_groups_.at(group).params();
    const auto position =
        std::ranges::find_if(members, [&](const at::Tensor& each) { return each.is_same(param); }) -
        members.begin();
    Problem problem = error.problems().front();
    const Path owner = path_of_param(find_name(param), group, position);
    problem.path.insert(problem.path.begin(), owner.begin(), owner.end());
    throw Error(c10::str("cannot make the state of ", adapter()->schema().kind(),
                         " for a parameter of shape ", shape_text(param.sizes())),
                {problem});
  }
}

void SchemaOptimizer::count_params(const at::Tensor& sweep_start) {
  totals_ = {};
  sweep_start_ = sweep_start.unsafeGetTensorImpl();
  calls_left_ = 0;
  for (const torch::optim::OptimizerParamGroup& group : param_groups_) {
    for (const at::Tensor& param : group.params()) totals_.add(info_of(param));
    calls_left_ += 2 * group.params().size();
  }
}

}  // namespace optstate::detail
