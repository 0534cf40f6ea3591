#include "schema/check_tensor.hpp"

#include <ATen/ops/scalar_tensor.h>

#include <algorithm>

namespace optstate::detail {
namespace {

std::string pattern_text(const c10::DimVector& pattern) {
  std::string text;
  for (const std::int64_t size : pattern) {
    text += (text.empty() ? "" : ", ") + (size == rule::kAnySize ? "_" : std::to_string(size));
  }
  return "[" + text + "]";
}

template <class Allowed, class Format>
std::string either(const Allowed& allowed, Format format) {
  std::string text;
  for (auto candidate = allowed.begin(); candidate != allowed.end(); ++candidate) {
    if (!*candidate || std::find(allowed.begin(), candidate, *candidate) != candidate) continue;
    text += (text.empty() ? "" : " or ") + format(**candidate);
  }
  return text;
}

// Null where the rule does not apply.
template <class Allowed>
const Allowed* applicable(const std::optional<Rule>& rule, bool leftover, const FieldRules& field,
                          const Question& question,
                          const Allowed& (Question::*ask)(const FieldRules&) const) {
  if (leftover && rule && rule->uses_options()) return nullptr;
  try {
    return &(question.*ask)(field);
  } catch (const Error&) {
    if (!leftover) throw;
    return nullptr;
  }
}

Value tensor_from_number(const Value& number, std::optional<at::ScalarType> dtype) {
  if (const auto* integer = number.get_if<std::int64_t>()) {
    return at::scalar_tensor(*integer, dtype.value_or(at::kLong));
  }
  return at::scalar_tensor(number.as<double>(), dtype.value_or(at::kDouble));
}

}  // namespace

Value check_tensor(const FieldRules& field, const Value& value, const Question& question,
                   const Trail& trail, const Leniency& leniency, bool leftover,
                   Findings& findings) {
  const std::optional<TensorInfo> info = info_of(value);
  const bool is_number = value.is<double>() || value.is<std::int64_t>();
  if (!info && !(is_number && field.spec.shape == "[]")) {
    raise(mismatch(Code::wrong_type, {}, "is", to_string(value), "a tensor"));
  }
  if (info && leniency.types_only) return value;
  const rule::Dtypes* const dtypes =
      applicable(field.dtype, leftover, field, question, &Question::dtypes);
  if (!info) return tensor_from_number(value, dtypes ? dtypes->front() : std::nullopt);

  if (field.values && !leftover) findings.ruled.push_back({value, field.values, trail.path()});
  const auto report = [&](Code code, const char* verb, std::string found, std::string expected) {
    findings.problems.push_back(
        mismatch(code, trail.path(), verb, std::move(found), std::move(expected)));
  };
  if (info->sparse && !field.spec.sparse)
    report(Code::wrong_type, "is", "sparse", "a dense tensor");
  const rule::Shapes* const shapes =
      applicable(field.shape, leftover, field, question, &Question::shapes);
  if (shapes != nullptr && !rule::allows(*shapes, info->shape))
    report(Code::wrong_shape, "has shape", shape_text(info->shape), either(*shapes, pattern_text));
  if (dtypes == nullptr || rule::allows(*dtypes, info->dtype)) return value;
  const at::ScalarType wanted = dtypes->front().value_or(info->dtype);
  if (!leniency.allow_casts || !can_cast(info->dtype, wanted)) {
    report(Code::wrong_dtype, "has dtype", dtype_name(info->dtype), either(*dtypes, dtype_name));
    return value;
  }
  findings.notes.push_back(
      {.path = trail.path(),
       .message = "is cast from " + dtype_name(info->dtype) + " to " + dtype_name(wanted)});
  return cast(value, wanted);
}

Value cast(const Value& tensor, at::ScalarType dtype) {
  if (const auto* data = tensor.get_if<at::Tensor>()) return data->detach().to(dtype);
  StoredTensor stored = *tensor.as<Stored>();
  stored.cast_to = dtype;
  if (const auto parts = stored.sparse) {
    stored.sparse = std::make_shared<StoredSparse>(
        StoredSparse{parts->indices, cast(parts->values, dtype).as<Stored>(), parts->coalesced});
  }
  return Stored(std::make_shared<StoredTensor>(std::move(stored)));
}

bool can_cast(at::ScalarType from, at::ScalarType to) {
  const auto is_float = [](at::ScalarType t) {
    static const auto packed = find_dtype("float4_e2m1fn_x2");  // PyTorch 2.7 lacks it.
    return c10::isFloatingType(t) && t != packed;
  };
  const auto is_integer = [](at::ScalarType t) { return c10::isIntegralType(t, false); };
  return (is_float(from) && is_float(to)) || (c10::isComplexType(from) && c10::isComplexType(to)) ||
         (is_integer(from) && to == at::kLong);
}

}  // namespace optstate::detail
