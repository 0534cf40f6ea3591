// The Python-like expressions in schema attributes. This folder does not use libtorch: optstatec
// type-checks and compiles the same trees that the interpreter evaluates.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace optstate::expression {

enum class Op : std::uint8_t {
  // Leaves.
  none,
  boolean,
  integer,
  real,
  string,
  name,
  wildcard,  // `_` or `any`
  omitted,   // A slice bound that was left out.
  // Postfix forms; the first child is the subject, except in a call.
  attribute,
  index,
  slice,
  call,
  method,
  // Lists.
  list,
  splat,
  // Arithmetic.
  negate,
  add,
  subtract,
  multiply,
  divide,
  floor_divide,
  modulo,
  power,
  is_in,
  // Comparisons. Chains, `is`, and `in` before a list are rewritten into these.
  less,
  less_equal,
  greater,
  greater_equal,
  equal,
  not_equal,
  // Logic.
  logical_not,
  logical_and,
  logical_or,
  conditional,  // Children: value, condition, other value.
  alternatives,
};

struct Node {
  Op op = Op::none;
  std::size_t offset = 0;  // In the source text.
  std::string text{};      // A name, attribute, function or string.
  std::int64_t integer = 0;
  double real = 0;
  std::vector<Node> children{};
};

class SyntaxError : public std::runtime_error {
 public:
  SyntaxError(std::size_t offset, const std::string& message)
      : std::runtime_error(message), offset_(offset) {}
  std::size_t offset() const { return offset_; }

 private:
  std::size_t offset_;
};

/// Throws SyntaxError, also for a text so long or deep that walking its tree would be unsafe.
Node parse(std::string_view source);

/// Equal up to spacing, parentheses and the spelling of numbers.
bool same(const Node& a, const Node& b);

inline bool is_param(const Node& node) { return node.op == Op::name && node.text == "param"; }
inline bool is_comparison(Op op) { return op >= Op::less && op <= Op::not_equal; }

}  // namespace optstate::expression
