// Checking a new group, and adding it to a libtorch optimizer.
#include <algorithm>
#include <unordered_set>

#include "libtorch/keyed_optimizer.hpp"
#include "optstate/detail/typed_adapter.hpp"
#include "schema/initial.hpp"
#include "schema/validate.hpp"
#include "schema/wire.hpp"

namespace optstate::detail {

void KeyedOptimizer::add_param_group(const ParamGroup& group, const NamedTensors& more_names) {
  names_.add(more_names);
  const TableRules& table = rules_of(*schema()).group;
  const std::size_t index = optimizer_.param_groups().size();
  const Trail groups("param_groups");
  Problems problems;
  std::vector<at::Tensor> params;
  for (const std::string& name : group.params) {
    const at::Tensor* const tensor = names_.find(name);
    if (tensor == nullptr)
      problems.push_back({.code = Code::missing, .path = {name}, .message = "no such parameter"});
    if (tensor != nullptr) params.push_back(*tensor);
  }
  Map wire = to_wire(table, options_of(*optimizer_.defaults().clone(), {}));
  ParamGroup of_inner{group.params};
  for (const auto& [key, value] : group.options) {
    const auto has_key = [&key = key](const FieldRules& field) {
      return KeyView(key) == field.wire.key;
    };
    if (inner_ && inner_->declares_option(key)) of_inner.options.insert(key, value);
    if (std::ranges::none_of(table.fields, has_key)) {
      if (of_inner.options.contains(key)) continue;
      problems.push_back({.code = Code::unexpected,
                          .path = (groups / index / key).path(),
                          .message = c10::str("is no option of ", schema()->kind(),
                                              "; your own keys go in extra_options()")});
    }
    wire[key] = value;
  }
  if (!problems.empty()) throw Error("", std::move(problems));

  Record global = rules_of(*schema()).global.blank();
  adapter_->read_global(optimizer_, global);
  Record record = checked_options(*schema(), wire, global, index);
  initialize_options(rules_of(*schema()), record, global);
  require_fit_params(*schema(), global, record, index, params, [&](const at::Tensor& param) {
    return names_.names(names_.number_of(param.unsafeGetTensorImpl())).data();
  });
  KeptOptions kept;
  collect_problems("", problems, [&] { kept = options_to_keep(record); });
  for (Problem& problem : problems)
    problem.path.insert(problem.path.begin(), {"param_groups", index});
  if (!problems.empty()) throw Error("", std::move(problems));
  std::unique_ptr<torch::optim::OptimizerOptions> options = optimizer_.defaults().clone();
  adapter_->stage_options(*options, record)();
  if (inner_) inner().add_param_group(of_inner, more_names);
  append_group(optimizer_, std::move(params), std::move(options));
  share_names(more_names);
  kept_.resize(index + 1);
  kept_.back() = std::move(kept);
  if (rules_of(*schema()).spec.eager) init_state(/*with_inner=*/false);
}

Record checked_options(const Schema& schema, const Map& wire, const Record& global,
                       std::size_t group) {
  Findings findings;
  Record record = rules_of(schema).group.blank();
  Cases cases(global);
  conform(rules_of(schema).group, wire, cases.of_options(), {}, Trail("param_groups") / group, {},
          findings, record);
  if (!findings.problems.empty()) throw Error("", std::move(findings.problems));
  return record;
}

Path path_of_param(const std::string* name, std::size_t group, std::int64_t position) {
  return name != nullptr ? Path{*name} : Path{"param_groups", group, "params", position};
}

void require_fit_params(const Schema& schema, const Record& global, Record options,
                        std::size_t group, const std::vector<at::Tensor>& params,
                        const NameOf& name_of) {
  const SchemaRules& rules = rules_of(schema);
  if (!rules.check || rules.check->reads.params) return;  // More groups may follow.
  Cases cases(global);
  cases.add_group(std::move(options));
  Problems problems;
  for (const at::Tensor& param : params) {
    try {
      if (param.defined()) require_fit_param(rules, cases.of(0, info_of(param), name_of(param)));
    } catch (const Error& error) {
      problems.emplace_back(error.problems().front()).path =
          path_of_param(name_of(param), group, &param - params.data());
    }
  }
  if (!problems.empty()) throw Error("", std::move(problems));
}

void append_group(torch::optim::Optimizer& optimizer, std::vector<at::Tensor> params,
                  std::unique_ptr<torch::optim::OptimizerOptions> options) {
  std::unordered_set<const c10::TensorImpl*> taken;
  for (const torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const at::Tensor& param : group.params()) taken.insert(param.unsafeGetTensorImpl());
  }
  for (std::size_t i = 0; i < params.size(); ++i) {
    const bool trainable = params[i].defined() && params[i].is_leaf();
    if (trainable && !taken.contains(params[i].unsafeGetTensorImpl())) continue;
    raise({.code = Code::usage,
           .path = {"param_groups", optimizer.param_groups().size(), "params", i},
           .message = trainable ? "is already in another group" : "is not a leaf tensor"});
  }
  if (auto* typed = dynamic_cast<GroupOptions*>(options.get()))
    typed->group = optimizer.param_groups().size();
  optimizer.param_groups().emplace_back(std::move(params), std::move(options));
}

}  // namespace optstate::detail
