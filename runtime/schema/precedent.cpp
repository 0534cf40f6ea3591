#include "schema/precedent.hpp"

namespace optstate::detail {
namespace {

bool is_bare_number(const Value& value) {
  return value.is<std::int64_t>() || value.is<double>() || value.is<bool>() || value.is<None>();
}

// Reading the element of one on a device would wait for the device.
bool is_cheap_tensor(const Value& value, const TensorInfo& info) {
  const auto* const tensor = value.get_if<at::Tensor>();
  return !info.sparse && (tensor == nullptr || tensor->is_cpu() || info.numel() != 1);
}

const void* object_behind(const Value& value) {
  if (const auto* tensor = value.get_if<at::Tensor>()) return tensor->unsafeGetTensorImpl();
  return value.is<Stored>() ? value.as<Stored>().get() : nullptr;
}

// Nothing if several have it, since which of them a slot stands for is then unknown.
std::optional<std::size_t> only_cell_with(const Value& tensor, const Cells& wire) {
  std::optional<std::size_t> found;
  for (std::size_t i = 0; i < wire.size(); ++i) {
    if (object_behind(wire.value(i)) == object_behind(tensor) && std::exchange(found, i)) return {};
  }
  return found;
}

}  // namespace

bool Precedent::Sample::is_like(const Value& value) const {
  if (!dtype) return value == number;
  const std::optional<TensorInfo> info = info_of(value);
  return info && info->dtype == *dtype && info->shape == at::IntArrayRef(shape) &&
         is_cheap_tensor(value, *info) && (info->numel() != 1 || number_of(value) == number);
}

void Precedent::remember(const Cells& wire, const Record& record) {
  is_known_ = false;
  samples_.clear();
  fillings_.clear();
  if (!record.extra.empty() || !record.in_doubt.empty()) return;
  for (std::size_t i = 0; i < wire.size(); ++i) {
    const Value& value = wire.value(i);
    const std::optional<TensorInfo> info = info_of(value);
    if (!(info ? is_cheap_tensor(value, *info) : is_bare_number(value))) return;
    samples_.push_back({wire.key(i), number_of(value)});
    if (!info) continue;
    samples_.back().dtype = info->dtype;
    samples_.back().shape.assign(info->shape.begin(), info->shape.end());
  }
  for (std::size_t slot = 0; slot < record.size(); ++slot) {
    if (!record[slot]) continue;
    const Value& value = *record[slot];
    const auto cell = object_behind(value) != nullptr ? only_cell_with(value, wire) : std::nullopt;
    if (!cell && !is_bare_number(value)) return;
    fillings_.push_back({slot, cell, cell ? Value() : value});
  }
  is_known_ = true;
}

bool Precedent::apply(const Cells& wire, Record& out) const {
  if (!is_known_ || wire.size() != samples_.size()) return false;
  for (std::size_t i = 0; i < wire.size(); ++i) {
    if (KeyView(wire.key(i)) != KeyView(samples_[i].key) || !samples_[i].is_like(wire.value(i)))
      return false;
  }
  for (const Filling& filling : fillings_)
    out[filling.slot].emplace(filling.cell ? wire.value(*filling.cell) : filling.number);
  return true;
}

}  // namespace optstate::detail
