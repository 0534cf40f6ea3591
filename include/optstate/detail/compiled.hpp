// What a generated header's code specializes and calls.
#pragma once

#include <c10/util/FunctionRef.h>

#include <string_view>

#include "optstate/detail/rule.hpp"

namespace optstate::detail {

/// optstatec specializes this for each optimizer. `Lazy` keeps it a template, so that a file that
/// only includes the header compiles none of it.
template <class S, class Lazy = void>
struct Compiled;

template <class S, class Table>
Record flattened(const Table& table) {
  Record record(TableTraits<Table>::spec);
  Compiled<S>::flatten(table, record);
  return record;
}

/// Empties the record's values.
template <class S, class Table>
Table unflattened(Record& record) {
  Table table;
  Compiled<S>::unflatten(record, table);
  return table;
}

/// What the rules of one parameter's state can see.
template <class S>
struct Surroundings {
  const at::Tensor& tensor;
  const typename S::Group& group;
  const typename S::Global& global;
  Totals params{};
  std::string_view name{};
  TensorInfo param = info_of(tensor);
  std::int64_t index = 0;
  std::int64_t outer = 0;

  Surroundings at_item(std::int64_t item) const {
    return {tensor, group, global, params, name, param, item, index};
  }
  /// Of a tensor that is like its parameter.
  rule::Shapes shapes() const { return {rule::Shape(param.shape)}; }
  rule::Dtypes dtypes() const { return {param.dtype}; }
};

namespace rule {

/// A field is None or absent if any of its layers is empty.
template <class T>
bool is_none(const T& field) {
  if constexpr (Optional<T>) {
    return !field || is_none(*field);
  } else if constexpr (std::same_as<T, at::Tensor>) {
    return !field.defined();
  } else if constexpr (std::same_as<T, Value>) {
    return field.template is<None>();
  } else {
    return false;
  }
}

/// For a field that may be absent: whether it is there, if only as None.
template <class T>
bool is_set(const T& field) {
  if constexpr (Optional<T>) {
    return field.has_value();
  } else {
    return !is_none(field);
  }
}

template <class T>
const auto& known(const T& field) {
  if (is_none(field)) throw_none();
  if constexpr (Optional<T>) {
    return known(*field);
  } else {
    return field;
  }
}

/// As known(), for a field that is not None.
template <class T>
auto& held(T& field) {
  if constexpr (Optional<T>) {
    return held(*field);
  } else {
    return field;
  }
}

template <class T>
bool is_true(const T& field) {
  return !is_none(field) && known(field);
}

template <class T>
Operand operand(const T& field) {
  return Operand(encode(field));
}

template <GeneratedEnum Enum>
std::string_view name_of(Enum choice) {
  const auto position = static_cast<std::size_t>(choice);
  return position < EnumNames<Enum>::names.size() ? EnumNames<Enum>::names[position] : "";
}

template <class Shapes, class Dtypes>
bool fits(const at::Tensor& tensor, const Shapes& shapes, const Dtypes& dtypes,
          bool may_be_sparse = false) {
  return tensor.defined() && (may_be_sparse || !tensor.is_sparse()) &&
         allows(shapes, tensor.sizes()) && allows(dtypes, tensor.scalar_type());
}

/// An empty `class_name` allows any class.
bool is_object(const Value& value, std::string_view class_name);

/// Filled with the number `fill`. Undefined if the first shape or dtype is left open.
/// `param` is undefined outside per-parameter state.
at::Tensor new_tensor(const at::Tensor& param, const Shapes& shapes, const Dtypes& dtypes,
                      const Value& fill = 0, Placement placement = {});

at::Tensor computed_tensor(const at::Tensor& param, const Shapes& shapes, const Dtypes& dtypes,
                           c10::function_ref<at::Tensor(const NewTensor&)> compute,
                           Placement placement);

/// For a field that has become due, and that only the class's initialize() can make.
[[noreturn]] void leave_to_library();

/// A list with Python's indices.
template <class List>
struct Items {
  explicit Items(const List& items) : list(items) {}
  typename List::const_reference operator[](Integer index) const {
    return list[position(list.size(), index)];
  }

  const List& list;
};

/// `value` as the type of a field, or of a list's items.
template <class T>
T as(Value value) {
  T typed{};
  decode(std::move(value), typed);
  return typed;
}

/// Nothing for an undefined tensor, for a field that tells absent from None.
inline std::optional<at::Tensor> if_defined(at::Tensor tensor) {
  return tensor.defined() ? std::optional(std::move(tensor)) : std::nullopt;
}

template <class Items, class In, class Make>
Items list_of(Integer length, const In& in, Make make_item) {
  Items items;
  for (Integer index = 0; index < length; ++index) items.push_back(make_item(in.at_item(index)));
  return items;
}

/// Whether `test` holds for an item of a list or a map. Only a list has an `index` of its own.
template <class Items, class In, class Test>
bool any_item(const Items& items, const In& in, Test test) {
  Integer index = 0;
  for (const auto& item : items) {
    if constexpr (Sequence<Items>) {
      if (test(item, in.at_item(index++))) return true;
    } else if (test(item.second, in)) {
      return true;
    }
  }
  return false;
}

}  // namespace rule
}  // namespace optstate::detail

// A schema may compare a value with itself, or state a condition that never holds.
#define OPTSTATE_BEGIN_RULES                                                                  \
  _Pragma("GCC diagnostic push") _Pragma("GCC diagnostic ignored \"-Wtautological-compare\"") \
      _Pragma("GCC diagnostic ignored \"-Wtype-limits\"")
#define OPTSTATE_END_RULES _Pragma("GCC diagnostic pop")
