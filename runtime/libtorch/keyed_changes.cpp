// Following parameters that are replaced, added or removed.
#include <algorithm>

#include "libtorch/keyed_optimizer.hpp"
#include "schema/carry.hpp"
#include "schema/wire.hpp"

namespace optstate::detail {

void ParamNames::replace(const at::Tensor& old, const at::Tensor& next) {
  const std::size_t number = number_of(old.unsafeGetTensorImpl());
  numbers_.erase(old.unsafeGetTensorImpl());
  numbers_[next.unsafeGetTensorImpl()] = number;
  for (const std::string& name : names_[number]) tensors_.at(name) = next;
}

void KeyedOptimizer::replace(const std::string& name, const at::Tensor& next,
                             const at::Tensor& sources, std::int64_t dim) {
  const at::Tensor old = names_.find(name) != nullptr ? *names_.find(name) : at::Tensor();
  std::vector<torch::optim::OptimizerParamGroup>& groups = optimizer_.param_groups();
  const auto is_old = [&](const at::Tensor& param) { return param.is_same(old); };
  const auto group = std::ranges::find_if(
      groups, [&](const auto& each) { return std::ranges::any_of(each.params(), is_old); });
  if (group == groups.end()) fail(Code::missing, "the optimizer has no such parameter");
  if (!next.is_same(old) && names_.number_of(next.unsafeGetTensorImpl()) != ParamNames::kUnnamed)
    fail(Code::usage, "the new tensor already has a name of its own");

  const SchemaRules& rules = rules_of(*schema());
  const auto number = static_cast<std::size_t>(group - groups.begin());
  const Map options =
      to_wire(rules.group,
              options_of(group->options(), number < kept_.size() ? kept_[number] : KeptOptions()));
  Record record = rules.global.blank();
  adapter_->read_global(optimizer_, record);
  const Map global = to_wire(rules.global, record);
  Findings findings;
  Validator validator(*schema(), global, &options, {.allow_pending = true}, findings);
  validator.add_group(options);
  record = rules.state.blank();
  auto& states = optimizer_.state();
  if (const auto found = states.find(old.unsafeGetTensorImpl());
      found != states.end() && found->second)
    adapter_->read_state(*found->second, record);
  const WireStyle style{.pending = adapter_->creates_missing_fields()
                                       ? &validator.cases.of(0, info_of(next), &name)
                                       : nullptr};
  const Map gathered = gathered_state(record.empty() ? Map() : to_wire(rules.state, record, style),
                                      *schema(), global, options, name, old, next, sources, dim);
  Record& checked = validator.state({name, 0, 0, info_of(next)}, gathered);
  std::unique_ptr<torch::optim::OptimizerParamState> state =
      checked.empty() ? nullptr : adapter_->make_state(checked);

  if (inner_) inner().replace(name, next, sources, dim);
  share_names({{name, next}});
  states.erase(old.unsafeGetTensorImpl());
  if (state) states[next.unsafeGetTensorImpl()] = std::move(state);
  for (torch::optim::OptimizerParamGroup& each : groups)
    std::ranges::replace_if(each.params(), is_old, next);
  names_.replace(old, next);
}

void KeyedOptimizer::rekey(const NamedTensors& named_parameters,
                           std::optional<std::size_t> group_for_new) {
  std::vector<torch::optim::OptimizerParamGroup>& groups = optimizer_.param_groups();
  if (group_for_new && *group_for_new >= groups.size())
    fail(Code::usage, "the optimizer has no group ", *group_for_new);
  ParamNames names;
  names.add(named_parameters);
  const auto is_named = [](const ParamNames& in, const at::Tensor& tensor) {
    return in.number_of(tensor.unsafeGetTensorImpl()) != ParamNames::kUnnamed;
  };
  ska::flat_hash_set<const void*> placed;
  for (const auto& group : groups) {
    for (const at::Tensor& param : group.params()) placed.insert(param.unsafeGetTensorImpl());
  }
  std::vector<std::vector<at::Tensor>> members(groups.size());
  std::vector<at::Tensor> gone;
  bool has_changed = false;
  const auto add = [&](std::size_t group, const std::string& name, const at::Tensor& tensor) {
    if (!tensor.is_leaf())
      raise({.code = Code::usage, .path = {name}, .message = "is not a leaf tensor"});
    if (placed.insert(tensor.unsafeGetTensorImpl()).second)
      members[group].push_back(tensor), has_changed = true;
  };
  for (std::size_t group = 0; group < groups.size(); ++group) {
    for (const at::Tensor& param : groups[group].params()) {
      (is_named(names, param) ? members[group] : gone).push_back(param);
      if (is_named(names, param) || !is_named(names_, param)) continue;
      for (const std::string& name : names_.names(names_.number_of(param.unsafeGetTensorImpl()))) {
        if (const at::Tensor* successor = names.find(name)) add(group, name, *successor);
      }
    }
  }
  for (const auto& [name, tensor] : named_parameters.items) {
    if (group_for_new && tensor.defined() && tensor.requires_grad() && !is_named(names_, tensor) &&
        names_.find(name) == nullptr)
      add(*group_for_new, name, tensor);
  }
  if ((has_changed || !gone.empty()) && split_of(*schema()) != Split::by_param &&
      !optimizer_.state().empty())
    fail(Code::unsupported, schema()->kind(), " state runs across all parameters; clear it first");

  if (inner_) inner().rekey(named_parameters, group_for_new);
  share_names(named_parameters);
  for (const at::Tensor& param : gone) optimizer_.state().erase(param.unsafeGetTensorImpl());
  for (std::size_t group = 0; group < groups.size(); ++group)
    groups[group].params() = std::move(members[group]);
  names_ = std::move(names);
  if (rules_of(*schema()).spec.eager) init_state(/*with_inner=*/false);
}

}  // namespace optstate::detail
