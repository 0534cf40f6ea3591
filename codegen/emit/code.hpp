// A piece of a rule as a C++ expression, and the conversions between its types.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "model/model.hpp"

namespace optstate::codegen {

/// The C++ type of a piece of code. `operand` is known only when it runs.
enum class Kind : std::uint8_t {
  boolean,
  integer,
  real,
  string,
  shape,
  dtype,
  operand,
  none,
  tensor,
  param,
  params,
  outer,
  table,
  container
};

/// The reasons for which a piece of code may have no value.
enum Fault : std::uint8_t {
  kNone = 1,
  kOverflow = 2,
  kZero = 4,
  kRange = 8,
  kNegative = 16,
  kWrongType = 32,
  kDomain = 64
};

struct Code {
  std::string text;
  Kind kind;
  unsigned faults = 0;
  /// A member that may be None or absent, which known() turns into a value of its kind.
  const Field* maybe = nullptr;
  const Table* table = nullptr;
  const Field* list = nullptr;  // Of a container.
  bool is_compound = false;     // It needs parentheses beside an operator.
  int depth = 0;                // Of its brackets.

  std::string grouped() const { return is_compound ? "(" + text + ")" : text; }
};

/// The member that `path` spells.
Code member_code(const Field& field, const std::string& path);

using Operands = std::vector<Code>;

/// `format` has a {} for each operand, and evaluates them in order, or has only one.
Code composed(Kind kind, std::string_view format, const Operands& operands, unsigned faults = 0);
/// C++ leaves open which argument is evaluated first. Where that could change the reason for
/// having no value, this names the operands first, from left to right.
Code in_order(Kind kind, std::string_view format, const Operands& operands, unsigned faults = 0);

/// Each gives code that throws for None, and for a value of another type.
Code known(const Code& code);
Code converted(const Code& code, Kind kind);
/// None is false.
Code truth(const Code& code);
/// None stays None.
Code dynamic(const Code& code);

/// The C++ type that holds a value of any kind up to `operand`.
std::string_view type_of(Kind kind);

}  // namespace optstate::codegen
