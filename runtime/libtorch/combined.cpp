#include "optstate/combined.hpp"

#include <ATen/core/grad_mode.h>

#include "libtorch/keyed_optimizer.hpp"

namespace optstate {

Combined& Combined::add(std::string prefix, Keyed optimizer) {
  detail::naming_action("cannot combine '" + prefix + "'", [&] {
    if (prefix.empty() || parts_.contains(prefix))
      detail::fail(Code::usage, "each part needs a prefix of its own");
    ska::flat_hash_map<const void*, const std::string*> owners;
    for (const auto& [other, part] : parts_) {
      for (const auto& group : part.optimizer().param_groups()) {
        for (const at::Tensor& param : group.params()) owners[param.unsafeGetTensorImpl()] = &other;
      }
    }
    const detail::LiveOptimizer live = detail::Access::implementation(optimizer).live();
    for (const detail::LiveOptimizer::Param& param : live.params) {
      const auto owner = owners.find(param.tensor.unsafeGetTensorImpl());
      if (owner == owners.end()) continue;
      detail::raise({.code = Code::ambiguous,
                     .path = {param.names.front()},
                     .message = "already belongs to '" + *owner->second + "'"});
    }
  });
  parts_.insert(std::move(prefix), std::move(optimizer));
  return *this;
}

at::Tensor Combined::step(const torch::optim::Optimizer::LossClosure& closure) {
  at::Tensor loss;
  if (closure) {
    const at::AutoGradMode gradients(true);
    loss = closure();
  }
  for (auto& [prefix, part] : parts_) part.step();
  return loss;
}

void Combined::zero_grad(bool set_to_none) {
  for (auto& [prefix, part] : parts_) part.zero_grad(set_to_none);
}

Dict<StateDict> Combined::state_dict() const {
  Dict<StateDict> states;
  for (const auto& [prefix, part] : parts_) states.insert(prefix, part.state_dict());
  return states;
}

LoadReport Combined::load_state_dict(Dict<StateDict> states, const LoadOptions& options) {
  const auto open = [&] {
    detail::Document document;
    Problems problems;
    for (auto& part : states) {
      detail::collect_problems(part.first, problems, [&] {
        document.insert(part.first, detail::table_of(std::move(part.second)));
      });
    }
    if (!problems.empty()) throw Error("", std::move(problems));
    return document;
  };
  return detail::load_document("cannot load the state", open, detail::members_of(*this, ""),
                               detail::Selection::all_entries, options);
}

std::vector<detail::Member> detail::members_of(const Combined& optimizers,
                                               const std::string& name) {
  std::vector<Member> members;
  for (const auto& [prefix, part] : optimizers.parts()) {
    members.push_back({name.empty() ? prefix : c10::str(name, ".", prefix),
                       &detail::Access::implementation(part)});
  }
  return members;
}

}  // namespace optstate
