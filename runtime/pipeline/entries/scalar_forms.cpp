#include "pipeline/entries/scalar_forms.hpp"

#include <ATen/ops/scalar_tensor.h>

#include "state/walk.hpp"

namespace optstate::detail {
namespace {

// Returns whether the saved number will become a tensor that it was not.
bool restore_form(Value& value, const Value& saved, const Value* live) {
  if (items_of(value) != nullptr && items_of(saved) != nullptr) {
    std::vector<Value> items = std::move(to_items(value));
    const std::vector<Value>* const old = live != nullptr ? items_of(*live) : nullptr;
    bool changes = false;
    for (std::size_t i = 0; i < std::min(items.size(), items_of(saved)->size()); ++i)
      changes = restore_form(items[i], (*items_of(saved))[i],
                             old && i < old->size() ? &(*old)[i] : nullptr) ||
                changes;
    // A schema does not tell a tuple from a list.
    value = (old != nullptr ? *live : saved).is<Tuple>() ? Value(Tuple(items.begin(), items.end()))
                                                         : Value(List(items.begin(), items.end()));
    return changes;
  }
  if (!value.is<double>() || number_of(saved) != value) return false;
  const std::optional<TensorInfo> info = info_of(saved);
  if (info) value = at::scalar_tensor(value.as<double>(), info->dtype);
  return !info && live != nullptr && live->is<at::Tensor>();
}

bool is_option_set(const Map& options, const char* flag) {
  return options.contains(flag) && options.at(flag) == Value(true);
}

}  // namespace

KernelOptions::KernelOptions(const Map& options)
    : is_fused(is_option_set(options, "fused")),
      is_capturable(is_option_set(options, "capturable")) {}

void restore_scalars(const TableRules& table, Map& wire, const Cells& saved, const Map* live,
                     const LiveOptimizer::Param& param, KernelOptions kernels, Load& load) {
  for (const FieldRules& field : table.fields) {
    if (field.spec.type > FieldType::real || !field.wire.is_plain()) continue;
    Value* const value = wire.find(field.wire.key);
    if (value == nullptr) continue;
    const Value* const before = saved.find(field.wire.key);
    if (const auto info = before ? info_of(*before) : std::nullopt;
        info &&
        (!value->is<at::Tensor>() || value->as<at::Tensor>().scalar_type() != info->dtype)) {
      *value = scalar_tensor(to_real(*value), info->dtype);
    }
    // As the step length of LBFGS is, while it is still the integer that lr was given as.
    if (value->is<double>() && before != nullptr && before->is<std::int64_t>()) *value = *before;
    if (!value->is<at::Tensor>()) continue;
    // A step count stays on the CPU, unless the kernels need it beside the parameter.
    Target target;
    if (kernels.is_capturable || kernels.is_fused || field.spec.form != "tensor" ||
        field.spec.device == "param")
      target.device = param.tensor.device();
    if (kernels.is_fused) *value = value->as<at::Tensor>().to(at::kFloat);
    if (const Value* old = live ? live->find(field.wire.key) : nullptr;
        old && old->is<at::Tensor>())
      target.live = old->as<at::Tensor>();
    if (target.live.defined() || !target.device.is_cpu())
      *value = load.place(*value, target, Trail(param.names.front()));
  }
}

void restore_forms(Map& options, const Map& saved, const Map& live, std::size_t group, Load& load) {
  for (auto& [key, value] : options) {
    if (saved.contains(key) && restore_form(value, saved.at(key), live.find(key))) {
      load.note({.path = {"param_groups", group, key},
                 .message = "was saved as a float, but stays a tensor, which rounds differently"});
    }
  }
}

}  // namespace optstate::detail
