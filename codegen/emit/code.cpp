#include "emit/code.hpp"

#include <fmt/args.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>

#include "emit/cpp_names.hpp"

namespace optstate::codegen {
namespace {

Kind kind_of(const Field& field) {
  constexpr std::array kKinds = {Kind::boolean, Kind::integer, Kind::real,
                                 Kind::string,  Kind::dtype,   Kind::tensor,
                                 Kind::table,   Kind::operand, Kind::operand};
  return field.container == Container::none ? kKinds.at(static_cast<std::size_t>(field.type))
                                            : Kind::container;
}

// A member that is known to hold a value, as a value of its kind.
Code held(const Field& field, Code code) {
  code.table = field.table;
  code.list = &field;
  if (code.kind != Kind::string) return code;
  return composed(Kind::string, field.choices ? "rule::name_of({})" : "std::string_view({})",
                  {code});
}

}  // namespace

Code member_code(const Field& field, const std::string& path) {
  const Code member{path, kind_of(field)};
  if (member.kind == Kind::operand) return composed(Kind::operand, "rule::operand({})", {member});
  return can_be_empty(field) ? Code{.text = path, .kind = member.kind, .maybe = &field}
                             : held(field, member);
}

Code composed(Kind kind, std::string_view format, const Operands& operands, unsigned faults) {
  const bool is_compound = format.starts_with("{} ") || format.starts_with('!');
  Code code{.text = {}, .kind = kind, .faults = faults, .is_compound = is_compound};
  fmt::dynamic_format_arg_store<fmt::format_context> texts;
  for (const Code& operand : operands) {
    texts.push_back(is_compound || format.starts_with("{}.") ? operand.grouped() : operand.text);
    code.faults |= operand.faults;
    code.depth = std::max(code.depth, operand.depth + 1);
  }
  code.text = fmt::vformat(format, texts);
  return code;
}

Code in_order(Kind kind, std::string_view format, const Operands& operands, unsigned faults) {
  Code code = composed(kind, format, operands, faults);
  const auto can_fail = [](const Code& operand) { return operand.faults != 0; };
  if (std::ranges::count_if(operands, can_fail) < 2 ||
      std::has_single_bit(composed(kind, format, operands).faults))
    return code;
  std::string body;
  Operands names;
  for (const Code& operand : operands) {
    names.push_back(
        {fmt::format("{}{}", static_cast<char>('a' + names.size()), code.depth), operand.kind});
    body += fmt::format("const auto {} = {}; ", names.back().text, operand.text);
  }
  code.text = fmt::format("[&] {{ {}return {}; }}()", body, composed(kind, format, names).text);
  code.is_compound = false;
  return code;
}

Code known(const Code& code) {
  if (code.maybe != nullptr)
    return held(*code.maybe, composed(code.kind, "rule::known({})", {code}, kNone));
  if (code.kind != Kind::operand && code.kind != Kind::none) return code;
  return composed(Kind::operand, "rule::known({})", {code}, kNone);
}

Code dynamic(const Code& code) {
  if (code.kind == Kind::operand || code.kind == Kind::none)
    return composed(Kind::operand, "{}", {code});
  const bool is_member = code.maybe || code.kind == Kind::tensor || code.kind >= Kind::table;
  return composed(Kind::operand, is_member ? "rule::operand({})" : "rule::Operand({})", {code});
}

Code converted(const Code& code, Kind kind) {
  if (code.kind == kind) return known(code);
  const std::string_view format =
      kind == Kind::integer ? "rule::as_integer({})"
                            : (kind == Kind::shape ? "rule::as_shape({})" : "rule::as_dtype({})");
  return composed(kind, format, {dynamic(code)}, kNone | kWrongType);
}

Code truth(const Code& code) {
  if (code.kind != Kind::boolean)
    return composed(Kind::boolean, "rule::truth({})", {dynamic(code)}, kWrongType);
  return code.maybe ? composed(Kind::boolean, "rule::is_true({})", {code}) : code;
}

std::string_view type_of(Kind kind) {
  constexpr std::array kTypes = {
      "bool",        "std::int64_t",   "double",       "std::string_view",
      "rule::Shape", "at::ScalarType", "rule::Operand"};
  return kTypes.at(static_cast<std::size_t>(kind));
}

}  // namespace optstate::codegen
