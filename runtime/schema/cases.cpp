#include "schema/cases.hpp"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "state/walk.hpp"

namespace optstate::detail {
namespace {

// Whether the field's generated member can be None. A rule sees no more than that could hold.
bool can_be_none(const FieldSpec& field) {
  const bool has_empty_state = field.container == Container::none &&
                               (field.type == FieldType::tensor || field.type >= FieldType::object);
  return has_empty_state || field.optional || field.nullable || !field.when.empty();
}

bool has_alternatives(const Record& record, std::size_t slot) {
  const auto key = [&](std::size_t i) {
    return record.field(i).wire.empty() ? record.field(i).name : record.field(i).wire;
  };
  for (std::size_t other = 0; other < record.size(); ++other) {
    if (other != slot && key(other) == key(slot)) return true;
  }
  return false;
}

bool can_read(const Seen* table, const std::vector<std::size_t>& slots) {
  return std::ranges::all_of(slots, [&](std::size_t slot) {
    if (table == nullptr) return false;
    const Record& record = table->record();
    return std::ranges::count(record.in_doubt, slot) == 0 &&
           (record[slot] || can_be_none(record.field(slot)) || has_alternatives(record, slot));
  });
}

}  // namespace

bool Seen::is_new(std::size_t slot, const std::vector<std::size_t>& wanted,
                  std::optional<Value>& value) const {
  is_typed_.resize(record_->size());
  if (is_typed_[slot] || std::ranges::count(wanted, slot) == 0) return false;
  value = (*record_)[slot];
  is_typed_[slot] = value.has_value();
  if (!value) return true;
  replace_tensors(*value, [](const Value& tensor) {
    if (!tensor.is<Stored>()) return tensor;
    const TensorInfo info = *info_of(tensor);
    if (info.sparse) return Value(at::empty(info.shape, at::dtype(info.dtype).layout(at::kSparse)));
    return Value(at::Tensor(at::detail::empty_meta(info.shape, info.dtype)));
  });
  return true;
}

Case::Case(const Seen* global, const Seen* group, const std::optional<TensorInfo>& param,
           const Totals& params)
    : scope_{.group = group, .global = global, .params = params} {
  if (!param) return;
  param_ = {dtype_of_param_[0].emplace(param->dtype), like_param_[0].emplace(param->shape)};
  scope_.param = &param_;
}

bool Question::can_answer(const Rule& rule) const {
  const Reads& reads = rule.reads;
  return (in->scope_.name != nullptr || !reads.name) &&
         (in->param() != nullptr || !(reads.param || reads.params)) && can_read(self, reads.self) &&
         can_read(in->scope_.group, reads.group) && can_read(in->scope_.global, reads.global);
}

const Answer& Question::answer(const Rule& rule) const {
  if (rule.number >= in->answers_.size()) in->answers_.resize(rule.number + 1);
  std::unique_ptr<Answer>& known = in->answers_[rule.number];
  const Reads& reads = rule.reads;
  if (!known || !reads.self.empty() || reads.index || reads.outer || reads.name)
    known = std::make_unique<Answer>(evaluate(rule, nullptr));
  return *known;
}

Answer Question::evaluate(const Rule& rule, const rule::NewTensor* made) const {
  Scope scope = in->scope_;
  scope.self = self;
  scope.index = index;
  scope.outer = outer;
  scope.made = made;
  scope.reads = &rule.reads;
  try {
    if (!can_answer(rule)) rule::throw_none();
    return rule.answer(scope);
  } catch (const rule::Undefined& why) {
    fail(Code::bad_value, "has a rule, ", rule.text, ", that cannot be evaluated: ", why.what());
  }
}

const rule::Shapes& Question::shapes(const FieldRules& field) const {
  static const rule::Shapes any(1);
  if (!field.shape) return in->like_param_;
  return can_answer(*field.shape) ? std::get<rule::Shapes>(answer(*field.shape)) : any;
}

const rule::Dtypes& Question::dtypes(const FieldRules& field) const {
  static const rule::Dtypes any(1);
  if (!field.dtype) return in->dtype_of_param_;
  return can_answer(*field.dtype) ? std::get<rule::Dtypes>(answer(*field.dtype)) : any;
}

void Cases::add_group(Record options) {
  seen_groups_.emplace_back(groups_.emplace_back(std::move(options)));
}

Case& Cases::of(std::size_t group, const std::optional<TensorInfo>& param,
                const std::string* name) {
  const std::array<std::int64_t, 2> head = {static_cast<std::int64_t>(group),
                                            param ? static_cast<std::int64_t>(param->dtype) : -1};
  const auto [number, is_new] = known_.add({head, param ? param->shape : at::IntArrayRef()});
  if (is_new)
    cases_
        .emplace_back(&seen_global_, group < groups_.size() ? &seen_groups_[group] : nullptr, param,
                      totals)
        .is_of_state_ = true;
  return cases_[number].named(name);
}

}  // namespace optstate::detail
