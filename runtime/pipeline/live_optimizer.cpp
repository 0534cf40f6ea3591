#include "pipeline/live_optimizer.hpp"

#include "schema/validate.hpp"

namespace optstate::detail {

Totals LiveOptimizer::totals() const {
  Totals counted;
  if (!rules().uses_totals) return counted;
  for (const Group& group : groups) {
    for (const std::size_t member : group.members) counted.add(info_of(params[member].tensor));
  }
  return counted;
}

std::unique_ptr<Cases> LiveOptimizer::cases() const {
  auto made = std::make_unique<Cases>(global);
  made->totals = totals();
  for (const Group& group : groups) made->add_group(group.options);
  return made;
}

Split split_of(const Schema& schema) {
  const SchemaRules& rules = rules_of(schema);
  const bool spans_params = rules.spec.ordered || rules.spec.first_param_only || rules.uses_totals;
  return spans_params ? Split::not_at_all_optimizer : Split::by_param;
}

NamedTensors named_params(const LiveOptimizer& live) {
  NamedTensors named;
  for (const LiveOptimizer::Param& param : live.params) {
    for (const std::string& name : param.names) named.items.emplace_back(name, param.tensor);
  }
  return named;
}

void describe_row(const LiveOptimizer::Param& param, StateTable& state, std::size_t row) {
  const at::Tensor& tensor = param.tensor;
  state.has_device_params = state.has_device_params || !tensor.is_cpu();
  const bool has_order = tensor.dim() > 1 && tensor.layout() == at::kStrided;
  state.set_layout(row, info_of(tensor),
                   has_order ? dense_strides(tensor.sizes(), tensor.strides()) : c10::DimVector());
  if (param.names.size() > 1 || !state.aliases(row).empty())
    state.details[row].aliases.assign(param.names.begin() + 1, param.names.end());
}

void require_loadable(StateTable& state, const LiveOptimizer& live) {
  std::vector<const at::Tensor*> params;
  const ParamOfRow param_of = [&](std::size_t row) {
    if (params.empty()) {
      params.resize(state.size());
      for (const LiveOptimizer::Param& param : live.params) {
        if (const std::size_t own = state.find(param.names.front()); own != kNoRow)
          params[own] = &param.tensor;
      }
    }
    return params[row];
  };
  Findings findings =
      validate_table(state, *live.schema, {.allow_pending = live.creates_missing_fields}, param_of);
  Problems& problems = findings.problems;
  state.schema = live.rules().encoded;
  state.ruled_tensors = std::move(findings.ruled);
  for (const std::string& name : live.ungrouped) {
    problems.push_back({.code = Code::unsupported,
                        .path = {name},
                        .message = "has state but is in no group; erase that state, or "
                                   "keep it in its group with no gradient"});
  }
  if (!problems.empty()) throw Error("", std::move(problems));
}

}  // namespace optstate::detail
