#include "emit/operators.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace optstate::codegen {
namespace {

using expression::Op;

bool is_number(const Code& code) { return code.kind == Kind::integer || code.kind == Kind::real; }

// C++ would round an integer that it compares with a double, which a short literal survives.
bool compares_natively(const Code& a, const Code& b) {
  const auto is_short = [](const Code& code) {
    return code.text.size() < 16 && code.text.find_first_not_of("-0123456789") == std::string::npos;
  };
  return is_number(a) && is_number(b) && (a.kind == b.kind || is_short(a) || is_short(b));
}

Code ordering(const Code& a, const Code& b, std::string_view symbol, std::string_view test) {
  if (compares_natively(a, b))
    return in_order(Kind::boolean, fmt::format("{{}} {} {{}}", symbol), {a, b});
  return composed(Kind::boolean, fmt::format("std::{}({{}})", test),
                  {arithmetic("compare", {a, b}, 0)});
}

}  // namespace

Code arithmetic(std::string_view function, Operands operands, unsigned faults,
                std::optional<Kind> result) {
  Kind kind =
      std::ranges::count(operands, Kind::real, &Code::kind) > 0 ? Kind::real : Kind::integer;
  const bool picks_either =
      (function == "min" || function == "max") && operands[0].kind != operands[1].kind;
  if (picks_either || !std::ranges::all_of(operands, is_number)) {
    kind = Kind::operand;
    faults |= kWrongType | kRange;
    std::ranges::transform(operands, operands.begin(), dynamic);
  }
  const std::string format =
      fmt::format("rule::{}({})", function, operands.size() == 1 ? "{}" : "{}, {}");
  return in_order(result.value_or(kind), format, operands, faults);
}

Code equality(const Code& a, const Code& b, bool wants_equal) {
  const auto signed_as_wanted = [&](const Code& code) {
    return wants_equal ? code : composed(Kind::boolean, "!{}", {code});
  };
  if ((a.maybe && b.kind == Kind::none) || (b.maybe && a.kind == Kind::none))
    return signed_as_wanted(composed(Kind::boolean, "rule::is_none({})", {a.maybe ? a : b}));
  if (!a.maybe && !b.maybe) {
    if (is_number(a) && is_number(b))
      return wants_equal ? ordering(a, b, "==", "is_eq") : ordering(a, b, "!=", "is_neq");
    if (a.kind == Kind::shape && b.kind == Kind::shape)
      return signed_as_wanted(in_order(Kind::boolean, "rule::same({}, {})", {a, b}));
    if (a.kind == b.kind && a.kind < Kind::operand)
      return in_order(Kind::boolean, wants_equal ? "{} == {}" : "{} != {}", {a, b});
  }
  return signed_as_wanted(in_order(Kind::boolean, "rule::equal({}, {})", {dynamic(a), dynamic(b)}));
}

Code binary(Op op, const Code& a, const Code& b) {
  switch (op) {
    case Op::add:
      if (a.kind == Kind::shape)
        return composed(Kind::shape, "rule::shape({{{}, {}}})", {a, converted(b, Kind::shape)});
      return arithmetic("add", {a, b}, kOverflow);
    case Op::subtract: return arithmetic("subtract", {a, b}, kOverflow);
    case Op::multiply:
      if (a.kind == Kind::shape && b.kind == Kind::integer)
        return in_order(Kind::shape, "rule::repeat({}, {})", {a, b}, kRange);
      return arithmetic("multiply", {a, b}, kOverflow);
    case Op::divide: return arithmetic("divide", {a, b}, kZero, Kind::real);
    case Op::floor_divide: return arithmetic("floor_divide", {a, b}, kZero | kOverflow);
    case Op::modulo: return arithmetic("modulo", {a, b}, kZero);
    case Op::power: return arithmetic("power", {a, b}, kZero | kOverflow | kDomain);
    case Op::less: return ordering(a, b, "<", "is_lt");
    case Op::less_equal: return ordering(a, b, "<=", "is_lteq");
    case Op::greater: return ordering(a, b, ">", "is_gt");
    default: return ordering(a, b, ">=", "is_gteq");
  }
}

}  // namespace optstate::codegen
