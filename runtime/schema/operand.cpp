#include "optstate/detail/operand.hpp"

#include <ATen/ScalarOps.h>

#include <algorithm>

#include "optstate/detail/convert.hpp"
#include "state/tensor_info.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace rule {
namespace {

[[noreturn]] void refuse(const Operand& x) {
  if (is_none(x)) throw_none();
  throw Undefined("a value in it has the wrong type");
}

template <class T>
const T* value_if(const Operand& x) {
  const auto* const value = std::get_if<Value>(&x.held);
  return value == nullptr ? nullptr : value->get_if<T>();
}

template <class T>
const T& required(const T* found, const Operand& x) {
  if (found == nullptr) refuse(x);
  return *found;
}

bool is_number(const Operand& x) { return value_if<Integer>(x) || value_if<double>(x); }

template <class Function>
auto on_number(const Operand& x, Function function) {
  const auto* const integer = value_if<Integer>(x);
  return integer != nullptr ? function(*integer) : function(required(value_if<double>(x), x));
}

template <class Result, class Function>
Result on_numbers(const Operand& a, const Operand& b, Function function) {
  return on_number(
      a, [&](auto x) { return on_number(b, [&](auto y) { return Result(function(x, y)); }); });
}

std::string_view as_text(const Operand& x) { return required(value_if<std::string>(x), x); }

const std::vector<Value>* items_if(const Operand& x) {
  const auto* const value = std::get_if<Value>(&x.held);
  return value == nullptr ? nullptr : items_of(*value);
}

std::optional<at::ScalarType> dtype_if(const Value& value) {
  const auto* const object = value.get_if<Object>();
  return object != nullptr && object->module == "torch" && object->form == Object::Form::reference
             ? find_dtype(object->name)
             : std::nullopt;
}

}  // namespace

Operand::Operand(Value value) {
  if (const std::optional<at::ScalarType> dtype = dtype_if(value)) {
    held = *dtype;
  } else {
    held = std::move(value);
  }
}

bool is_none(const Operand& x) { return value_if<None>(x) != nullptr; }

Operand known(Operand x) {
  if (is_none(x)) throw_none();
  return x;
}

bool truth(const Operand& x) { return !is_none(x) && required(value_if<bool>(x), x); }
Integer as_integer(const Operand& x) { return required(value_if<Integer>(x), x); }
Shape as_shape(const Operand& x) {
  if (const auto* sizes = std::get_if<Shape>(&x.held)) return *sizes;
  Shape sizes;
  for (const Value& item : required(items_if(x), x))
    sizes.append(Sizes(as_integer(Operand(item))).sizes);
  return sizes;
}
at::ScalarType as_dtype(const Operand& x) {
  return required(std::get_if<at::ScalarType>(&x.held), x);
}

Value as_scalar(const Operand& x) {
  if (const auto* dtype = std::get_if<at::ScalarType>(&x.held)) return dtype_object(*dtype);
  if (!is_none(x) && !is_number(x) && !value_if<bool>(x) && !value_if<std::string>(x)) refuse(x);
  return std::get<Value>(x.held);
}

Operand add(const Operand& a, const Operand& b) {
  if (const auto* head = std::get_if<Shape>(&a.held)) return shape({*head, as_shape(b)});
  return on_numbers<Operand>(a, b, [](auto x, auto y) { return add(x, y); });
}
Operand subtract(const Operand& a, const Operand& b) {
  return on_numbers<Operand>(a, b, [](auto x, auto y) { return subtract(x, y); });
}
Operand multiply(const Operand& a, const Operand& b) {
  if (const auto* sizes = std::get_if<Shape>(&a.held)) return repeat(*sizes, as_integer(b));
  if (const auto* sizes = std::get_if<Shape>(&b.held)) return repeat(*sizes, as_integer(a));
  return on_numbers<Operand>(a, b, [](auto x, auto y) { return multiply(x, y); });
}
double divide(const Operand& a, const Operand& b) {
  return on_numbers<double>(a, b, [](auto x, auto y) { return divide(x, y); });
}
Operand floor_divide(const Operand& a, const Operand& b) {
  return on_numbers<Operand>(a, b, [](auto x, auto y) { return floor_divide(x, y); });
}
Operand modulo(const Operand& a, const Operand& b) {
  return on_numbers<Operand>(a, b, [](auto x, auto y) { return modulo(x, y); });
}
Operand power(const Operand& a, const Operand& b) {
  return on_numbers<Operand>(a, b, [](auto x, auto y) { return power(x, y); });
}
double sqrt(const Operand& a) {
  return on_number(a, [](auto x) { return sqrt(x); });
}
std::partial_ordering compare(const Operand& a, const Operand& b) {
  return on_numbers<std::partial_ordering>(a, b, [](auto x, auto y) { return compare(x, y); });
}

Operand negate(const Operand& a) {
  return on_number(a, [](auto x) { return Operand(negate(x)); });
}
Operand abs(const Operand& a) {
  return on_number(a, [](auto x) { return Operand(abs(x)); });
}
Integer floor(const Operand& a) {
  return on_number(a, [](auto x) { return floor(x); });
}
Integer ceil(const Operand& a) {
  return on_number(a, [](auto x) { return ceil(x); });
}
Integer round(const Operand& a) {
  return on_number(a, [](auto x) { return round(x); });
}
Integer truncate(const Operand& a) {
  if (const auto* flag = value_if<bool>(a)) return *flag ? 1 : 0;
  return on_number(a, [](auto x) { return truncate(x); });
}
double log2(const Operand& a) {
  return on_number(a, [](auto x) { return log2(x); });
}
Operand min(const Operand& a, const Operand& b) { return std::is_gt(compare(a, b)) ? b : a; }
Operand max(const Operand& a, const Operand& b) { return std::is_lt(compare(a, b)) ? b : a; }

bool equal(const Operand& a, const Operand& b) {
  if (is_number(a) && is_number(b)) return std::is_eq(compare(a, b));
  const auto same = [](const auto* x, const auto* y) { return x && y && *x == *y; };
  return (is_none(a) && is_none(b)) || same(value_if<bool>(a), value_if<bool>(b)) ||
         same(value_if<std::string>(a), value_if<std::string>(b)) ||
         same(std::get_if<Shape>(&a.held), std::get_if<Shape>(&b.held)) ||
         same(std::get_if<at::ScalarType>(&a.held), std::get_if<at::ScalarType>(&b.held));
}

bool is_in(const Operand& item, const Operand& among) {
  if (const auto* text = value_if<std::string>(among))
    return rule::is_in(as_text(item), std::string_view(*text));
  const auto is_it = [&](const auto& other) { return equal(item, Operand(other)); };
  if (const auto* sizes = std::get_if<Shape>(&among.held))
    return std::ranges::any_of(*sizes, is_it);
  return items_if(among) != nullptr ? std::ranges::any_of(*items_if(among), is_it) : is_it(among);
}
bool startswith(const Operand& text, const Operand& part) {
  return as_text(text).starts_with(as_text(part));
}
bool endswith(const Operand& text, const Operand& part) {
  return as_text(text).ends_with(as_text(part));
}

Operand element(const Operand& list, Integer index) {
  if (const auto* sizes = std::get_if<Shape>(&list.held)) return item(*sizes, index);
  const std::vector<Value>& items = required(items_if(list), list);
  return Operand(items[position(items.size(), index)]);
}

Integer len(const Operand& x) {
  if (const auto* sizes = std::get_if<Shape>(&x.held)) return std::ssize(*sizes);
  if (const auto* entries = value_if<Map>(x)) return std::ssize(*entries);
  return std::ssize(required(items_if(x), x));
}

Operand attribute(const Operand& subject, std::string_view name) {
  if (const auto* table = value_if<Map>(subject))
    return table->contains(name) ? Operand(table->at(name)) : Operand();
  if (const auto* params = std::get_if<Totals>(&subject.held))
    return name == "numel" ? params->numel : params->real_numel;
  const auto* const value = std::get_if<Value>(&subject.held);
  if (const auto* object = value_if<Object>(subject))
    return object->state.is<Map>() ? attribute(Operand(object->state), name) : Operand();
  if (items_if(subject) != nullptr) return {};
  const std::optional<TensorInfo> field = value == nullptr ? std::nullopt : info_of(*value);
  const TensorInfo& tensor =
      required(field ? &*field : std::get_if<TensorInfo>(&subject.held), subject);
  if (name == "shape") return tensor.shape;
  if (name == "dtype") return tensor.dtype;
  if (name == "is_sparse") return tensor.sparse;
  if (name != "ndim" && name != "numel") refuse(subject);
  return name == "ndim" ? tensor.ndim() : tensor.numel();
}

at::Tensor tensor(const Operand& x) {
  if (const auto* data = value_if<at::Tensor>(x)) return data->detach().to_dense();
  return on_number(x, [](auto number) { return at::native::wrapped_scalar_tensor(number); });
}

}  // namespace rule

Value dtype_object(at::ScalarType dtype) {
  return Object{"torch", dtype_name(dtype), Object::Form::reference};
}

at::ScalarType to_dtype(const Value& value) {
  const std::optional<at::ScalarType> dtype = rule::dtype_if(value);
  if (!dtype) raise(mismatch(Code::wrong_type, {}, "is", to_string(value), "a torch.dtype"));
  return *dtype;
}

}  // namespace optstate::detail
