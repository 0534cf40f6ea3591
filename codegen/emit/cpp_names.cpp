#include "emit/cpp_names.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "expression/expression.hpp"

namespace optstate::codegen {
namespace {

// Keywords, and the lower-case object-like macros of GCC and the C library.
constexpr std::string_view kReserved =
    " alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t"
    " char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr"
    " constinit continue decltype default delete do double dynamic_cast else enum explicit export"
    " extern false float for friend goto if inline int long mutable namespace new noexcept not"
    " not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires"
    " return short signed sizeof static static_assert static_cast struct switch template this"
    " thread_local throw true try typedef typeid typename typeof union unsigned using virtual void"
    " volatile wchar_t while xor xor_eq defined assert errno linux unix i386 stdin stdout stderr"
    " math_errhandling offsetof alloca sched_priority NULL ";

// What the included headers already declare in the global namespace.
constexpr std::string_view kGlobals =
    " at boost c10 caffe2 std torch main abs access clock clone div exp floor free gamma index"
    " kill link log nice pipe pow rand random read remove rename round select signal sin sleep"
    " sqrt stat sync system time tm wait write FILE ";

bool is_listed(std::string_view list, const std::string& name) {
  return list.find(" " + name + " ") != std::string_view::npos;
}

std::string global_identifier(const std::string& name) {
  return is_listed(kGlobals, name) ? name + "_" : identifier(name);
}

template <class IsTaken>
std::string distinct(const std::string& name, std::string spelling, IsTaken is_taken) {
  while (spelling != name && is_taken(spelling)) spelling += '_';
  return spelling;
}

// A tensor can be undefined and a Value null, so these need no std::optional to be missing.
bool has_empty_state(const Field& field) {
  return field.type == FieldType::tensor || field.type >= FieldType::object;
}

std::string optional_of(const std::string& type) { return "::std::optional<" + type + ">"; }

std::string literal(const Field& field, const expression::Node& value) {
  if (field.choices != nullptr) {
    const std::vector<std::string>& values = field.choices->values;
    const std::string& name =
        field.choices->names[std::ranges::find(values, value.text) - values.begin()];
    return fmt::format("{}::{}", qualified_name(*field.choices),
                       enumerator_name(name, *field.choices));
  }
  std::vector<std::string> parts;
  switch (field.type) {
    case FieldType::boolean: return value.integer != 0 ? "true" : "false";
    case FieldType::string: return string_literal(value.text);
    case FieldType::real: return real_literal(value.real);
    case FieldType::dtype: return "::optstate::detail::rule::" + identifier(value.text);
    case FieldType::table:
      for (const Field& part : field.table->fields)
        parts.push_back(literal(part, value.children[part.wire().path[0].index.value_or(0)]));
      return fmt::format("{}{{{}}}", qualified_name(*field.table), fmt::join(parts, ", "));
    default:
      return value.op == expression::Op::integer ? std::to_string(value.integer) : field.fallback;
  }
}

}  // namespace

std::string identifier(const std::string& name) {
  return is_listed(kReserved, name) ? name + "_" : name;
}

std::string member_name(const Field& field, const std::vector<Field>& siblings) {
  // The generated structs have members of their own with these names.
  const bool generated = is_listed(" extra Group State Global ", field.name);
  const std::string spelling = generated ? field.name + "_" : identifier(field.name);
  return distinct(
      field.name, field.has("deprecated") ? "deprecated_" + field.name : spelling,
      [&](const std::string& s) { return std::ranges::count(siblings, s, &Field::name) > 0; });
}

std::string enumerator_name(const std::string& value, const Enum& owner) {
  return distinct(value, identifier(value),
                  [&](const std::string& s) { return std::ranges::count(owner.names, s) > 0; });
}

std::string namespace_name(const std::vector<std::string>& scope) {
  std::string name;
  for (const std::string& part : scope) {
    name += name.empty() ? global_identifier(part) : "::" + identifier(part);
  }
  return name;
}

std::string type_name(const TypeDeclaration& type) {
  return type.scope.empty() ? global_identifier(type.name) : identifier(type.name);
}

std::string qualified_name(const TypeDeclaration& type) {
  return (type.scope.empty() ? "::" : "::" + namespace_name(type.scope) + "::") + type_name(type);
}

std::string value_type(const Field& field) {
  switch (field.type) {
    case FieldType::boolean: return "bool";
    case FieldType::integer: return "::std::int64_t";
    case FieldType::real: return "double";
    case FieldType::string: return field.choices ? qualified_name(*field.choices) : "::std::string";
    case FieldType::dtype: return "::at::ScalarType";
    case FieldType::tensor: return "::at::Tensor";
    case FieldType::table: return qualified_name(*field.table);
    default: return "::optstate::Value";
  }
}

std::string item_type(const Field& field) {
  return field.has("null_items") && !has_empty_state(field) ? optional_of(value_type(field))
                                                            : value_type(field);
}

std::string contents_type(const Field& field) {
  std::string item = item_type(field);
  switch (field.container) {
    case Container::list: return "::std::vector<" + item + ">";
    case Container::string_map: return "::optstate::Dict<" + item + ">";
    case Container::int_map: return "::std::map<::std::int64_t, " + item + ">";
    default: return item;
  }
}

bool can_be_empty(const Field& field) {
  return field.nullable || field.may_be_absent() ||
         (field.container == Container::none && has_empty_state(field));
}

std::string cpp_type(const Field& field) {
  std::string type = contents_type(field);
  int missing_states = (field.nullable ? 1 : 0) + (field.may_be_absent() ? 1 : 0);
  if (field.container == Container::none && has_empty_state(field)) --missing_states;
  for (int i = 0; i < missing_states; ++i) type = optional_of(type);
  return type;
}

std::string real_literal(double value) {
  if (!std::isfinite(value)) {
    return fmt::format("{}::std::numeric_limits<double>::{}()", value < 0 ? "-" : "",
                       std::isnan(value) ? "quiet_NaN" : "infinity");
  }
  const std::string digits = fmt::format("{}", value);
  return digits.find_first_of(".e") == std::string::npos ? digits + ".0" : digits;
}

std::string initializer(const Field& field) {
  if (field.fallback.empty() || field.fallback == "None") return "{}";
  const expression::Node value = expression::parse(field.fallback);
  if (field.is_scalar()) return " = " + literal(field, value);
  std::vector<std::string> items;
  items.reserve(value.children.size());
  for (const expression::Node& item : value.children) items.push_back(literal(field, item));
  return fmt::format(" = {}{{{}}}", contents_type(field), fmt::join(items, ", "));
}

std::string string_literal(std::string_view text) {
  std::string literal = "\"";
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte < 0x20 || byte >= 0x7F) {
      literal += fmt::format("\\{:03o}", byte);
      continue;
    }
    if (c == '"' || c == '\\' || c == '?') literal += '\\';
    literal += c;
  }
  return literal + '"';
}

}  // namespace optstate::codegen
