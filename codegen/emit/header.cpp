#include "emit/header.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "emit/compiled.hpp"
#include "emit/cpp_names.hpp"
#include "emit/traits.hpp"
#include "expression/text.hpp"
#include "optstate/detail/release.hpp"

namespace optstate::codegen {
namespace {

std::string comment(const Declaration& declaration, std::string_view indent) {
  std::string text;
  for (std::string line : declaration.doc) {
    // A backslash at the end would continue the comment onto the next line.
    line.erase(line.find_last_not_of("\\ \t\r") + 1);
    text += fmt::format("{}///{}\n", indent, expression::escaped(line, "\t"));
  }
  return text;
}

std::string in_namespace(const TypeDeclaration& type, const std::string& body) {
  if (type.scope.empty()) return body + "\n";
  return fmt::format("namespace {0} {{\n\n{1}\n}}  // namespace {0}\n\n",
                     namespace_name(type.scope), body);
}

// What the header holds for one type.
struct TypeCode {
  std::string definition;
  std::string traits;
  std::string uses{};       // The versions of the types that it is made of.
  std::string functions{};  // The user defines these in the schema's own namespace.

  std::string version() const {
    std::uint64_t hash = 0xCBF29CE484222325U;  // FNV-1a
    for (const char c : definition + traits + uses)
      hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001B3U;
    return fmt::format("{:016x}", hash);
  }
};

// The types of one header. With its version in its symbols, objects that saw two versions of a type
// do not link. Two headers may both hold a type, but only the same one.
struct Types {
  void add(const TypeDeclaration& type, const TypeCode& code) {
    const std::string version = code.version();
    std::string guard = "OPTSTATE_TYPE_";
    for (const std::string& part : type.scope) guard += fmt::format("{}{}_", part.size(), part);
    guard += type.name;
    const std::string declarations =
        fmt::format("inline namespace v{} {{\n{}}}\n{}", version, code.definition, code.functions);
    text += fmt::format("#ifndef {0}\n#define {0} 0x{1}U\n\n{2}{3}\n#endif\n\n", guard, version,
                        in_namespace(type, declarations), code.traits);
    clashes += fmt::format(
        "#elif defined({0}) && {0} != 0x{1}U\n#error \"another schema has a different {2}; give "
        "each its own namespace, as in: namespace mine;\"\n",
        guard, version, qualified_name(type).substr(2));
  }

  std::string text;
  std::string clashes;
};

TypeCode code_of(const Enum& declared) {
  std::string enumerators;
  std::string names;
  for (const std::string& name : declared.names)
    enumerators += fmt::format("  {},\n", enumerator_name(name, declared));
  for (const std::string& value : declared.values)
    names += fmt::format("      {},\n", string_literal(value));
  return {fmt::format("{}enum class {} {{\n{}}};\n", comment(declared, ""), type_name(declared),
                      enumerators),
          fmt::format("template <>\nstruct optstate::detail::EnumNames<{}> {{\n"
                      "  static constexpr std::array<std::string_view, {}> names{{\n{}  }};\n}};\n",
                      qualified_name(declared), declared.values.size(), names)};
}

TypeCode code_of(const Table& table) {
  std::string members;
  std::string uses;  // An enum's values are in the table's own traits.
  for (const Field& field : table.fields) {
    members += fmt::format("{}  {} {}{};\n", comment(field, "  "), cpp_type(field),
                           member_name(field, table.fields), initializer(field));
    if (field.table != nullptr) uses += code_of(*field.table).version();
  }
  if (table.has("open")) {
    members += "  /// Keys that the schema does not declare.\n  ::optstate::Map extra{};\n";
  }
  return {fmt::format("{}struct {} {{\n{}}};\n", comment(table, ""), type_name(table), members),
          emit_table_traits(table), uses};
}

std::string user_functions(const Optimizer& optimizer) {
  std::string text;
  if (optimizer.has("predicate")) {
    text += fmt::format(
        "\n/// Define this: it returns what is wrong with a parameter's state, if anything.\n"
        "::std::optional<::std::string> {0}(\n"
        "    const ::at::Tensor& param, const {1}::Group& group, const {1}::State& state);\n",
        function_name(optimizer, "predicate"), type_name(optimizer));
  }
  if (optimizer.has("migrate")) {
    text += fmt::format(
        "\n/// Define this: it rewrites state of an older `state.version` for version {}.\n"
        "void {}(::optstate::StateDict& state);\n",
        optimizer.version, function_name(optimizer, "migrate"));
  }
  return text;
}

TypeCode code_of(const Optimizer& optimizer) {
  std::string members;
  std::string uses;
  for (const auto& [alias, table] : {std::pair("Group", optimizer.group),
                                     {"State", optimizer.state},
                                     {"Global", optimizer.global}}) {
    members += fmt::format("  using {} = {};\n", alias,
                           table == nullptr ? "::optstate::NoFields" : qualified_name(*table));
    if (table != nullptr) uses += code_of(*table).version();
  }
  for (const Field& constant : optimizer.constants) {
    const bool is_text = constant.type == FieldType::string && constant.choices == nullptr;
    members += fmt::format("{}  static constexpr {} {}{};\n", comment(constant, "  "),
                           is_text ? "::std::string_view" : cpp_type(constant),
                           member_name(constant, optimizer.constants), initializer(constant));
  }
  return {
      fmt::format("{}struct {} {{\n{}}};\n", comment(optimizer, ""), type_name(optimizer), members),
      emit_schema_traits(optimizer) + "\n" + emit_compiled(optimizer), uses,
      user_functions(optimizer)};
}

// Any name that starts with a capital and has no lower-case letter might be somebody's macro.
std::set<std::string> possible_macros(const Model& model) {
  std::set<std::string> names;
  const auto add = [&](const std::string& name) {
    const auto is_lower = [](char c) { return c >= 'a' && c <= 'z'; };
    if (std::ranges::none_of(name, is_lower)) names.insert(identifier(name));
  };
  const auto add_type = [&](const TypeDeclaration& type) {
    add(type.name);
    std::ranges::for_each(type.scope, add);
  };
  for (const Enum& declared : model.enums) {
    add_type(declared);
    std::ranges::for_each(declared.names, add);
  }
  for (const Table& table : model.tables) {
    add_type(table);
    for (const Field& field : table.fields) add(field.name);
  }
  for (const Optimizer& optimizer : model.optimizers) {
    add_type(optimizer);
    for (const Field& constant : optimizer.constants) add(constant.name);
  }
  return names;
}

// A mix-in's fields are copied into their users, so an included mix-in needs no struct.
std::set<const Table*> needed_tables(const Model& model) {
  std::set<const Table*> needed;
  for (const Optimizer& optimizer : model.optimizers) {
    needed.insert({optimizer.group, optimizer.state, optimizer.global});
  }
  for (auto table = model.tables.rbegin(); table != model.tables.rend(); ++table) {
    if (table->at.source == &model.sources.front()) needed.insert(&*table);
    if (!needed.contains(&*table)) continue;
    for (const Field& field : table->fields) needed.insert(field.table);
  }
  return needed;
}

}  // namespace

std::string emit_header(const Model& model) {
  Types types;
  for (const Enum& declared : model.enums) types.add(declared, code_of(declared));
  const std::set<const Table*> needed = needed_tables(model);
  for (const Table& table : model.tables) {
    if (needed.contains(&table)) types.add(table, code_of(table));
  }
  for (const Optimizer& optimizer : model.optimizers) types.add(optimizer, code_of(optimizer));
  std::string hide;
  std::string restore;
  for (const std::string& name : possible_macros(model)) {
    hide += fmt::format("#pragma push_macro(\"{0}\")\n#undef {0}\n", name);
    restore += fmt::format("#pragma pop_macro(\"{}\")\n", name);
  }
  return fmt::format(
      "// Generated by optstatec from {}. Do not edit.\n#pragma once\n\n"
      "#define OPTSTATE_HEADER_CHECKS_RELEASE\n#include <optstate/detail/generated.hpp>\n"
      "#if OPTSTATE_RELEASE != {}\n"
      "#error \"this header was generated by another release of optstate; generate it again with "
      "optstatec\"\n{}#else\n{}\n{}{}#endif\n",
      expression::escaped(std::filesystem::path(model.sources.front().path).filename().string()),
      OPTSTATE_RELEASE, types.clashes, hide, types.text, restore);
}

}  // namespace optstate::codegen
