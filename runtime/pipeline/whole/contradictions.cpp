#include "pipeline/whole/contradictions.hpp"

#include <c10/util/flat_hash_map.h>

#include <algorithm>

namespace optstate::detail {
namespace {

struct Holder {
  Holder(const Member& member) : name(member.name), tensors(member.about.tensors()) {
    positions.reserve(tensors.items.size());
    for (std::size_t i = 0; i < tensors.items.size(); ++i)
      positions.emplace(tensors.items[i].second.unsafeGetTensorImpl(), i);
  }
  bool holds(const at::Tensor& tensor) const {
    return positions.count(tensor.unsafeGetTensorImpl()) > 0;
  }

  std::string name;
  NamedTensors tensors;
  ska::flat_hash_map<const void*, std::size_t> positions;
};

// What a wrapper puts before the optimizer's names. Nothing if the two share no parameter.
std::optional<std::string> shared_prefix(const Holder& optimizer, const Holder& module) {
  for (const auto& [name, tensor] : optimizer.tensors.items) {
    const auto found = module.positions.find(tensor.unsafeGetTensorImpl());
    if (found == module.positions.end()) continue;
    const std::string& in_module = module.tensors.items[found->second].first;
    if (in_module.ends_with(name)) return in_module.substr(0, in_module.size() - name.size());
  }
  return std::nullopt;
}

bool any_holds(const std::vector<Holder>& holders, const at::Tensor& tensor) {
  return std::ranges::any_of(holders, [&](const Holder& holder) { return holder.holds(tensor); });
}

}  // namespace

Problems contradictions_among(const std::vector<Member>& members) {
  std::vector<Holder> modules;
  std::vector<Holder> optimizers;
  for (const Member& member : members) {
    if (member.about.role == Role::module && !member.is_implicit) modules.emplace_back(member);
  }
  for (const Member& member : members) {
    if (!modules.empty() && member.about.role == Role::optimizer) optimizers.emplace_back(member);
  }
  const auto is_all_held = [&](const Holder& optimizer) {
    return std::ranges::all_of(optimizer.tensors.items,
                               [&](const auto& param) { return any_holds(modules, param.second); });
  };
  Problems problems;
  if (std::ranges::all_of(optimizers, is_all_held)) return problems;
  for (const Holder& module : modules) {
    Dict<at::Tensor> by_name;
    for (const auto& [name, tensor] : module.tensors.items) by_name.insert(name, tensor);
    for (const Holder& optimizer : optimizers) {
      const std::optional<std::string> prefix = shared_prefix(optimizer, module);
      for (const auto& [name, param] : optimizer.tensors.items) {
        const at::Tensor* const other = by_name.find(prefix.value_or("") + name);
        if (other == nullptr || !other->defined() || any_holds(modules, param) ||
            any_holds(optimizers, *other) ||
            (param.has_storage() && other->has_storage() && param.is_alias_of(*other)))
          continue;
        // Names alone prove little: a master copy has another dtype, and an average no gradient.
        const bool is_its_model = prefix || (modules.size() == 1 && other->requires_grad());
        if (!is_its_model ||
            (param.sizes() == other->sizes() &&
             (param.dtype() != other->dtype() || param.device() != other->device())))
          continue;
        problems.push_back({.code = Code::usage,
                            .path = {name},
                            .message = "is no longer the tensor of that name in " + module.name +
                                       "; after replacing a parameter, call replace() to keep its "
                                       "state, or build the optimizer again",
                            .entry = optimizer.name});
      }
    }
  }
  return problems;
}

}  // namespace optstate::detail
