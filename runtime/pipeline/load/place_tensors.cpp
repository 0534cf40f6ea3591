#include "pipeline/load/place_tensors.hpp"

#include <ATen/MemoryOverlap.h>

#include "schema/initial.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

const Value* counterpart(const Value* live, KeyView key) {
  if (live == nullptr) return nullptr;
  if (const auto* map = live->get_if<Map>()) return map->find(key);
  const std::vector<Value>* const items = items_of(*live);
  if (items == nullptr || key.is_name || key.index < 0 || key.index >= std::ssize(*items))
    return nullptr;
  return &(*items)[static_cast<std::size_t>(key.index)];
}

bool overlaps(const at::Tensor& a, const at::Tensor& b) {
  return b.defined() && a.has_storage() && b.has_storage() && a.is_alias_of(b) &&
         at::get_overlap_status(a, b) != at::MemOverlapStatus::No;
}

class Placer {
 public:
  Placer(const Owner& param, Load& load)
      : param_(param.live),
        saved_param_(param.saved),
        holds_scalars_(param.holds_scalars),
        fills_itself_(param.fills_itself),
        load_(load) {}

  void record(const TableRules& table, Record& fields, const Record& live, const Trail& trail) {
    for (const FieldRules& field : table.fields) {
      const std::optional<Value>& old = live[field.slot];
      if (!fields[field.slot]) continue;
      contents(&field, field.spec.container != Container::none, *fields[field.slot],
               old ? &*old : nullptr, trail / field.spec.name);
    }
    for (auto& [key, value] : fields.extra)
      contents(nullptr, false, value, live.extra.find(key), trail / key);
  }

 private:
  void nested(const TableRules& table, Map& fields, const Value* live, const Trail& trail) {
    for (auto& [key, value] : fields) {
      const FieldRules* const field = table.find(key.name());
      contents(field, field != nullptr && field->spec.container != Container::none, value,
               counterpart(live, key), field != nullptr ? trail / key : trail);
    }
  }

  // `whole` says that `value` is the field's list or map, and not one of its items.
  void contents(const FieldRules* field, bool whole, Value& value, const Value* live,
                const Trail& trail) {
    if (field != nullptr && field->spec.type >= FieldType::object) field = nullptr;
    Map* const entries = value.get_if<Map>();
    if (const std::optional<TensorInfo> info = info_of(value)) {
      value = load_.place(value, target(field, value, *info, live, trail), trail);
    } else if (entries != nullptr && field != nullptr && !whole) {
      nested(field->table, *entries, live, trail);
    } else if (entries != nullptr && !entries->subclass) {
      for (auto& [key, item] : *entries)
        contents(field, false, item, counterpart(live, key), trail / key);
    } else if (items_of(value) != nullptr) {
      std::vector<Value>& items = to_items(value);
      for (std::size_t i = 0; i < items.size(); ++i)
        contents(field, false, items[i], counterpart(live, i), trail / i);
    } else if (entries != nullptr || value.is<Object>()) {
      replace_tensors(value, [&](const Value& tensor) { return load_.place(tensor, {}, trail); });
    }
  }

  // Where the file does not give the parameter's strides, those of a memory format are taken for
  // them.
  bool was_laid_out_like_param(const Value& saved, const TensorInfo& info) const {
    if (info.sparse || info.shape.size() < 2 || info.shape != param_.sizes()) return false;
    const c10::DimVector strides = dense_strides(info.shape, strides_of(saved));
    if (!saved_param_->strides.empty())
      return same_layout(info.shape, strides, saved_param_->strides);
    return is_row_major(info.shape, strides) ||
           c10::is_channels_last_strides_2d(info.shape, strides) ||
           c10::is_channels_last_strides_3d(info.shape, strides);
  }

  // Where the schema says nothing, a tensor follows the one that it replaces, or else its
  // parameter. Only a step count stays on the CPU, as in PyTorch's load_state_dict().
  Target target(const FieldRules* field, const Value& saved, const TensorInfo& info,
                const Value* live, const Trail& trail) const {
    const at::IntArrayRef shape = info.shape;
    Target target;
    if (live != nullptr && live->is<at::Tensor>()) target.live = live->as<at::Tensor>();
    target.is_borrowed =
        target.live.defined() && param_.defined() &&
        (overlaps(target.live, param_) || overlaps(target.live, param_.mutable_grad()));
    const bool has_no_place = field == nullptr && !target.live.defined() && param_.defined() &&
                              !param_.is_cpu() &&
                              (!shape.empty() || trail.path().back() != Key("step"));
    if (has_no_place || (holds_scalars_ && shape.empty())) {
      target.device = param_.device();
    } else if (field != nullptr && param_.defined()) {
      target.device = device_for(field->placement, param_);
    } else if (target.live.defined()) {
      target.device = target.live.device();
    } else if (!param_.defined() && load_.views.has(saved)) {
      target.device = load_.home_of(saved);
    }
    if (fills_itself_ && !shape.empty()) target.device = at::kCPU;
    if (field != nullptr && !field->spec.strides.empty()) {
      target.strides = strides_for(field->placement, shape, param_);
    } else if (param_.defined() && was_laid_out_like_param(saved, info)) {
      target.strides = strides_for({}, shape, param_);
    }
    return target;
  }

  const at::Tensor& param_;
  const StateTable::Layout* saved_param_;
  bool holds_scalars_;
  bool fills_itself_;
  Load& load_;
};

}  // namespace

void place_tensors(const TableRules& table, Record& record, const Record& live, const Owner& param,
                   const Trail& trail, Load& load) {
  Placer(param, load).record(table, record, live, trail);
}

}  // namespace optstate::detail
