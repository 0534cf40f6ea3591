// The part of Stage that loads a tensor into a container of numbers.
#include "optstate/detail/stage.hpp"
#include "pipeline/load/staging.hpp"

namespace optstate::detail {

std::optional<std::size_t> Stage::count_of(const Value& saved, std::optional<std::size_t> wanted) {
  const std::optional<TensorInfo> info = info_of(saved);
  if (!info) return std::nullopt;
  const auto count = static_cast<std::size_t>(info->numel());
  if (info->shape.size() != 1 || info->sparse || c10::isComplexType(info->dtype) ||
      count != wanted.value_or(count))
    raise(mismatch(Code::wrong_shape, {}, "is", to_string(saved),
                   "a list of " + (wanted ? counted(*wanted, "number") : "numbers")));
  return count;
}

bool Stage::can_fill(const Value& saved, at::ScalarType dtype) const {
  return !eager_ && info_of(saved)->dtype == dtype && dtype != at::kBool;
}

void Stage::fill(const Value& saved, const at::Tensor& memory) const {
  load_->place(saved, {.live = memory, .keep_identity = true}, Trail(to_string(path_)));
}

at::Tensor Stage::numbers(const Value& saved, at::ScalarType dtype) const {
  at::Tensor found = eagerly().value(saved).as<at::Tensor>().cpu().contiguous();
  // A file's byte may be any number, and a C++ bool may not.
  if (found.scalar_type() == at::kBool) found = found.view(at::kByte).ne(0);
  if (found.scalar_type() == dtype) return found;
  at::Tensor converted = found.to(dtype);
  if (!c10::isFloatingType(dtype) && !converted.to(at::kDouble).equal(found.to(at::kDouble)))
    fail(Code::bad_value, "is ", to_string(saved), ", with a number that ", dtype_name(dtype),
         " cannot hold");
  return converted;
}

}  // namespace optstate::detail
