#include "schema/initial.hpp"

#include <ATen/ops/empty_strided.h>

#include <algorithm>

#include "state/failure.hpp"

namespace optstate::detail {
namespace {

bool is_open(const rule::Shapes& shapes, const rule::Dtypes& dtypes) {
  return !shapes.front() || !dtypes.front() ||
         std::ranges::count(*shapes.front(), rule::kAnySize) > 0;
}

std::optional<Value> initial_tensor(const FieldRules& field, const Question& question,
                                    const at::Tensor& param) {
  const rule::Shapes& shapes = question.shapes(field);
  const rule::Dtypes& dtypes = question.dtypes(field);
  if (is_open(shapes, dtypes)) return std::nullopt;
  try {
    if (!field.init || !field.init->reads.data)
      return rule::new_tensor(param, shapes, dtypes, field.init ? question.value(*field.init) : 0,
                              field.placement);
    const auto compute = [&](const rule::NewTensor& made) {
      return question.tensor(*field.init, made);
    };
    return rule::computed_tensor(param, shapes, dtypes, compute, field.placement);
  } catch (const rule::Undefined& why) {
    fail(Code::bad_value, "has a rule, ", field.init->text,
         ", that cannot be evaluated: ", why.what());
  }
}

at::Tensor allocated(const at::Tensor& param, const rule::Shape& shape, at::ScalarType dtype,
                     Placement placement) {
  return at::empty_strided(shape,
                           strides_for(placement, shape, param).value_or(row_major_strides(shape)),
                           at::TensorOptions(dtype).device(device_for(placement, param)));
}

std::optional<Value> blank_item(const FieldRules& field) {
  switch (field.spec.type) {
    case FieldType::boolean: return false;
    case FieldType::integer: return 0;
    case FieldType::real: return 0.0;
    case FieldType::string: return std::string(field.choices.empty() ? "" : field.choices.front());
    case FieldType::dtype: return dtype_object(at::kFloat);
    default: return std::nullopt;
  }
}

std::optional<Value> initial_item(const FieldRules& field, const Question& question,
                                  const at::Tensor& param) {
  const FieldType type = field.spec.type;
  const bool is_whole = field.spec.container == Container::none;
  if (type == FieldType::tensor) return initial_tensor(field, question, param);
  if (type == FieldType::table) {
    Record nested = field.table.blank();
    complete(field.table, nested, question, param, /*is_new=*/true);
    return std::move(nested).by_name();
  }
  if (field.init) {
    const Value& value = question.value(*field.init);
    return type == FieldType::real && !value.is<None>() ? Value(to_real(value)) : value;
  }
  if (field.fallback && is_whole) return field.fallback;
  if (field.spec.nullable && is_whole) return Value();
  return blank_item(field);
}

bool complete_nested(const FieldRules& field, Value& value, const Question& question,
                     const at::Tensor& param) {
  if (!field.table.has_conditions || field.spec.container != Container::none || !value.is<Map>())
    return false;
  Record nested(*field.table.spec, value.as<Map>());
  if (!complete(field.table, nested, question, param, /*is_new=*/false)) return false;
  value = std::move(nested).by_name();
  return true;
}

bool complete_field(const TableRules& table, const FieldRules& first, Record& record,
                    const Question& question, const at::Tensor& param, bool is_new) {
  for (const std::size_t slot : first.alternatives) {
    if (record[slot]) return complete_nested(table.fields[slot], *record[slot], question, param);
  }
  for (const std::size_t slot : first.alternatives) {
    const FieldRules& field = table.fields[slot];
    if (!field.spec.optional && (field.when ? question.holds(*field.when) : is_new))
      return (record[slot] = initial_value(field, question, param)).has_value();
  }
  return false;
}

}  // namespace

at::Device device_for(Placement placement, const at::Tensor& param) {
  return param.defined() && !placement.on_cpu ? param.device() : at::kCPU;
}

std::optional<c10::DimVector> strides_for(Placement placement, at::IntArrayRef shape,
                                          const at::Tensor& param) {
  if (placement.strides == Strides::contiguous) return row_major_strides(shape);
  if (placement.strides == Strides::param && param.defined() && param.layout() == at::kStrided &&
      param.sizes() == shape)
    return dense_strides(shape, param.strides());
  return std::nullopt;
}

at::Tensor rule::new_tensor(const at::Tensor& param, const Shapes& shapes, const Dtypes& dtypes,
                            const Value& fill, Placement placement) {
  if (is_open(shapes, dtypes)) return {};
  const at::Tensor tensor = allocated(param, *shapes.front(), *dtypes.front(), placement);
  if (fill == Value(0)) return tensor.zero_();
  try {
    return fill.is<Integer>() ? tensor.fill_(fill.as<Integer>()) : tensor.fill_(to_real(fill));
  } catch (const std::runtime_error& overflow) {
    throw Undefined(overflow.what());
  }
}

at::Tensor rule::computed_tensor(const at::Tensor& param, const Shapes& shapes,
                                 const Dtypes& dtypes,
                                 c10::function_ref<at::Tensor(const NewTensor&)> compute,
                                 Placement placement) {
  if (is_open(shapes, dtypes)) return {};
  const at::Tensor tensor = allocated(param, *shapes.front(), *dtypes.front(), placement);
  try {
    return tensor.copy_(compute({param, tensor}));
  } catch (const c10::Error& error) {
    throw Undefined(error.what_without_backtrace());
  }
}

at::Tensor rule::NewTensor::param() const { return owner.detach().to_dense(); }

at::Tensor rule::NewTensor::eye() const {
  if (blank.dim() < 2) return blank.new_ones(blank.sizes());
  const at::Tensor identity = blank.new_zeros(blank.sizes());
  identity.diagonal(0, -2, -1).fill_(1);
  return identity;
}

void rule::leave_to_library() { throw Undefined("initialize() makes it"); }

std::optional<Value> initial_value(const FieldRules& field, const Question& question,
                                   const at::Tensor& param) {
  if (field.spec.container == Container::none) return initial_item(field, question, param);
  if (field.spec.container != Container::list) return Map();
  if (field.fallback && !field.fallback->as<List>().empty()) return field.fallback;
  List items;
  const std::int64_t length = field.length ? question.value(*field.length).as<std::int64_t>() : 0;
  while (std::ssize(items) < length) {
    const Question item = question.at_item(std::ssize(items));
    const bool is_due =
        field.item_when ? item.holds(*field.item_when) : field.spec.null_items.empty();
    items.push_back(is_due ? initial_item(field, item, param).value_or(Value()) : Value());
  }
  return items;
}

std::optional<Value> backfilled(const FieldRules& field, Question question, const at::Tensor& param,
                                const TensorReplacer* read) {
  if (field.init && !question.can_answer(*field.init)) return std::nullopt;
  if (!field.init || !field.init->reads.data) return initial_value(field, question, param);
  Record with_data = question.self->record();
  bool lacks_data = false;
  for (const std::size_t slot : field.init->reads.self) {
    if (!with_data[slot]) continue;
    replace_tensors(*with_data[slot], [&](const Value& tensor) -> Value {
      const Value data = read != nullptr && tensor.is<Stored>() ? (*read)(tensor) : tensor;
      lacks_data = lacks_data || data.is<Stored>();
      return lacks_data ? data : data.as<at::Tensor>().to(device_for(field.placement, param));
    });
  }
  const Seen self(with_data);
  question.self = &self;
  if (lacks_data) return std::nullopt;
  std::optional<Value> made = initial_value(field, question, param);
  if (!made)
    fail(Code::missing, "is absent, and cannot be computed as ", field.init->text,
         ", since the schema leaves its shape or dtype open");
  return made;
}

bool copies_param(const TableRules& table) {
  return std::ranges::any_of(table.fields, [](const FieldRules& field) {
    return (field.init && field.init->reads.data && field.init->reads.param) ||
           copies_param(field.table);
  });
}

bool initialize_options(const SchemaRules& rules, Record& options, const Record& global) {
  Cases cases(global);
  bool changed = false;
  for (const FieldRules& field : rules.group.fields) {
    std::optional<Value>& value = options[field.slot];
    const bool is_unset =
        !value || *value == field.fallback.value_or(blank_item(field).value_or(List()));
    const Seen self(options);
    const Question question{&cases.of_options(), &self};
    if (!field.init || !is_unset || (field.when && !question.holds(*field.when))) continue;
    value = initial_value(field, question, {});
    changed = true;
  }
  return changed;
}

bool complete(const TableRules& table, Record& record, Question question, const at::Tensor& param,
              bool is_new) {
  const Seen self(record);
  question.self = &self;
  bool added = false;
  for (const FieldRules& first : table.fields) {
    try {
      added = complete_field(table, first, record, question, param, is_new) || added;
    } catch (const Error& error) {
      Problem problem = error.problems().front();
      problem.path.emplace(problem.path.begin(), first.spec.name);
      raise(std::move(problem));
    }
  }
  return added;
}

}  // namespace optstate::detail
