// Values in a rule whose type is known only when it runs: all of the interpreter's, and in
// generated code those of `optstate.Any` fields and of branches that differ. Each function throws
// Undefined for None, or for a value of the wrong type.
#pragma once

#include <string_view>
#include <variant>

#include "optstate/detail/arithmetic.hpp"
#include "optstate/value.hpp"

namespace optstate::detail::rule {

struct Operand {
  Operand() = default;
  template <class T>
    requires std::is_arithmetic_v<T>
  Operand(T number) : held(Value(number)) {}
  Operand(std::string_view text) : held(Value(std::string(text))) {}
  Operand(at::IntArrayRef shape) : held(Shape(shape)) {}
  Operand(Shape shape) : held(std::move(shape)) {}
  Operand(at::ScalarType dtype) : held(dtype) {}
  Operand(const TensorInfo& param) : held(param) {}
  Operand(const Totals& params) : held(params) {}
  explicit Operand(Value value);

  std::variant<Value, Shape, at::ScalarType, TensorInfo, Totals> held;
};

bool is_none(const Operand& x);
Operand known(Operand x);

/// As in Python, None is false.
bool truth(const Operand& x);
Integer as_integer(const Operand& x);
Shape as_shape(const Operand& x);
at::ScalarType as_dtype(const Operand& x);
/// None, a bool, a number, a string or a dtype.
Value as_scalar(const Operand& x);

Operand add(const Operand& a, const Operand& b);  // Also joins shapes.
Operand subtract(const Operand& a, const Operand& b);
Operand multiply(const Operand& a, const Operand& b);  // Also repeats a shape.
double divide(const Operand& a, const Operand& b);
Operand floor_divide(const Operand& a, const Operand& b);
Operand modulo(const Operand& a, const Operand& b);
Operand power(const Operand& a, const Operand& b);
double sqrt(const Operand& a);
Operand negate(const Operand& a);
Operand abs(const Operand& a);
Integer floor(const Operand& a);
Integer ceil(const Operand& a);
Integer round(const Operand& a);
Integer truncate(const Operand& a);  // Also takes a bool.
double log2(const Operand& a);
Operand min(const Operand& a, const Operand& b);
Operand max(const Operand& a, const Operand& b);
std::partial_ordering compare(const Operand& a, const Operand& b);
/// Takes None and any types. A tensor, a table or a list equals nothing.
bool equal(const Operand& a, const Operand& b);

bool is_in(const Operand& item, const Operand& among);
bool startswith(const Operand& text, const Operand& part);
bool endswith(const Operand& text, const Operand& part);

Integer len(const Operand& x);
Operand element(const Operand& list, Integer index);
Operand attribute(const Operand& subject, std::string_view name);

/// A tensor's elements, or a number that takes part in arithmetic as Python's numbers do.
at::Tensor tensor(const Operand& x);

/// What an `init` that computes a tensor can ask of the one that it fills.
struct NewTensor {
  at::Tensor param() const;
  /// The identity in its last two dimensions. With fewer, that matrix's diagonal.
  at::Tensor eye() const;

  const at::Tensor& owner;
  const at::Tensor& blank;
};

}  // namespace optstate::detail::rule
