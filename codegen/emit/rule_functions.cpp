#include "emit/rule_functions.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "emit/cpp_names.hpp"

namespace optstate::codegen {
namespace {

constexpr std::array<std::string_view, 7> kRuleAttributes = {"when",  "check",  "init",     "shape",
                                                             "dtype", "length", "item_when"};

// One text for each of self, group, global, param, params, index, outer, name and made.
using Variables = std::array<std::string, 9>;

std::string those_read(const detail::Reads& reads, const Variables& variables) {
  const std::array is_read = {!reads.self.empty(), !reads.group.empty(), !reads.global.empty(),
                              reads.param,         reads.params,         reads.index,
                              reads.outer,         reads.name,           reads.data};
  std::vector<std::string> chosen;
  for (std::size_t i = 0; i < variables.size(); ++i) {
    if (is_read.at(i) && !variables.at(i).empty()) chosen.push_back(variables.at(i));
  }
  return fmt::format("{}", fmt::join(chosen, ", "));
}

std::string reads_literal(const detail::Reads& reads) {
  const auto slots = [](const char* name, const std::vector<std::size_t>& all) {
    return fmt::format(".{} = {{{}}}", name, fmt::join(all, ", "));
  };
  const std::string flags =
      those_read(reads, {"", "", "", ".param = true", ".params = true", ".index = true",
                         ".outer = true", ".name = true", ".data = true"});
  const std::string fields = those_read(
      reads,
      {slots("self", reads.self), slots("group", reads.group), slots("global", reads.global)});
  return "{" + flags + (flags.empty() || fields.empty() ? "" : ", ") + fields + "}";
}

// The function's result type, and what it returns.
std::pair<std::string_view, std::string> result_of(const expression::Node& tree,
                                                   std::string_view attribute,
                                                   const ExpressionEmitter& emitter) {
  if (attribute == "shape") return {"rule::Shapes", emitter.allowed(tree, Kind::shape).text};
  if (attribute == "dtype") return {"rule::Dtypes", emitter.allowed(tree, Kind::dtype).text};
  const Code code = emitter.emit(tree);
  if (attribute == "length") return {"std::int64_t", converted(code, Kind::integer).text};
  if (attribute != "init") return {"bool", truth(code).text};
  return {"Value", code.kind <= Kind::real && !code.maybe
                       ? code.text
                       : "rule::as_scalar(" + dynamic(code).text + ")"};
}

// Unlike same(), it tells 1 from 1.0.
bool is_identical(const expression::Node& a, const expression::Node& b) {
  return a.op == b.op && same(a, b) && std::ranges::equal(a.children, b.children, is_identical);
}

constexpr std::string_view kMaybeUnused = "[[maybe_unused]] ";

}  // namespace

void add_tables(const Table* table, std::vector<const Table*>& tables) {
  if (table == nullptr || std::ranges::count(tables, table) > 0) return;
  for (const Field& field : table->fields) add_tables(field.table, tables);
  tables.push_back(table);
}

std::string state_function(std::string_view result, std::string_view name, std::string_view self,
                           const std::string& body) {
  return fmt::format(
      "  static {} {}([[maybe_unused]] {} self, [[maybe_unused]] const In& in) {{\n{}  }}\n\n",
      result, name, self, body);
}

std::string if_statement(const std::string& indent, const std::string& head,
                         const std::string& statement) {
  const bool fits = indent.size() + head.size() + statement.size() < 100;
  return indent + head + (fits ? " " : "\n  " + indent) + statement + "\n";
}

RuleFunctions::RuleFunctions(const Optimizer& optimizer) : optimizer_(optimizer) {
  for (const Table* table : {optimizer.global, optimizer.group, optimizer.state})
    add_tables(table, tables_);
  for (const Table* table : tables_) {
    listing_ += fmt::format("    rules.add_defaults<{}>();\n", type_of(*table));
    for (const Field& field : table->fields) {
      for (const std::string_view attribute : kRuleAttributes) {
        if (!field.has(attribute)) continue;
        const std::string listed = fmt::format("add<{}>({}, Attribute::{}, ", type_of(*table),
                                               &field - table->fields.data(), attribute);
        const Function& added = functions_[{&field, attribute}] =
            add_rule(*table, field, attribute, listed);
        reads_.params = reads_.params || added.reads.params;
        reads_.name = reads_.name || added.reads.name;
      }
    }
  }
  if (!optimizer.has("check")) return;
  Table no_fields;
  no_fields.name = optimizer.name;
  Field param;
  param.name = "param";
  param.attributes = optimizer.attributes;
  add_rule(no_fields, param, "check", "add_check(");
}

std::string RuleFunctions::type_of(const Table& table) const {
  if (&table == optimizer_.state) return "State";
  if (&table == optimizer_.group) return "Group";
  return &table == optimizer_.global ? "Global" : qualified_name(table);
}

std::string RuleFunctions::new_name(std::string wanted) {
  std::ranges::transform(wanted, wanted.begin(),
                         [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  std::string name = wanted;
  for (int number = 2; !names_.insert(name).second; ++number)
    name = fmt::format("{}{}", wanted, number);
  return name;
}

std::string RuleFunctions::parameters(const Table& table, const detail::Reads& reads,
                                      std::string_view prefix) const {
  Variables declared = {"const " + type_of(table) + "& self",
                        "const Group& group",
                        "const Global& global",
                        "const TensorInfo& param",
                        "const Totals& params",
                        "std::int64_t index",
                        "std::int64_t outer",
                        "std::string_view name",
                        "const rule::NewTensor& made"};
  for (std::string& parameter : declared) parameter.insert(0, prefix);
  return those_read(reads, declared);
}

void RuleFunctions::add_comment(const Table& table, const Field& field,
                                std::string_view attribute) {
  const Attribute& rule = field.attributes.find(attribute)->second;
  definitions_ +=
      fmt::format("  // {}.{}, {}: {}\n", table.name, field.name, attribute,
                  string_literal(rule.as_written.empty() ? rule.value : rule.as_written));
}

void RuleFunctions::define(const Table& table, const Function& function, std::string_view result,
                           const std::string& value, std::string_view prefix) {
  definitions_ += fmt::format("  static {} {}({}) {{\n    return {};\n  }}\n\n", result,
                              function.name, parameters(table, function.reads, prefix), value);
}

Code RuleFunctions::define_part(const Table& table, const Function& function, const Code& value,
                                std::string_view prefix) {
  define(table, function, codegen::type_of(value.kind),
         value.kind == Kind::shape ? "rule::Shape(" + value.text + ")" : value.text, prefix);
  const std::string arguments =
      those_read(function.reads,
                 {"self", "group", "global", "param", "params", "index", "outer", "name", "made"});
  return {fmt::format("{}({})", function.name, arguments), value.kind, value.faults};
}

ExpressionEmitter RuleFunctions::emitter_for(const Table& table, const Function& function,
                                             std::span<const Field> lets) {
  const auto spill = [this, &table, function](const Code& part) {
    return define_part(table, {new_name(function.name + "_part"), function.reads}, part,
                       kMaybeUnused)
        .text;
  };
  return {optimizer_, table, spill, [this, &table, lets](const expression::Node& part) {
            return call_let(table, lets, part);
          }};
}

// The front end has written the lets out, so a part is known for one by its tree.
std::optional<Code> RuleFunctions::call_let(const Table& table, std::span<const Field> lets,
                                            const expression::Node& part) {
  if (part.children.empty() || part.op == expression::Op::attribute) return std::nullopt;
  const auto let = std::ranges::find_if(lets, [&](const Field& each) {
    return is_identical(expression::parse(each.text("let")), part);
  });
  if (let == lets.end()) return std::nullopt;
  const auto [known, is_new] = lets_.try_emplace(&*let);
  if (!is_new) return known->second;
  const Function function{new_name(table.name + "_" + let->name),
                          reads_of(part, names_for(optimizer_, table))};
  const Code value = emitter_for(table, function, {lets.begin(), let}).emit(part);
  if (value.maybe != nullptr || value.kind > Kind::operand) return std::nullopt;
  add_comment(table, *let, "let");
  return known->second = define_part(table, function, value, "");
}

RuleFunctions::Function RuleFunctions::add_rule(const Table& table, const Field& field,
                                                std::string_view attribute,
                                                const std::string& listed) {
  const expression::Node tree = expression::parse(field.text(attribute));
  const expression::Names names = names_for(optimizer_, table);
  detail::Reads reads = reads_of(tree, names);
  reads.data =
      attribute == "init" && field.type == FieldType::tensor && is_tensor_valued(tree, names);
  const std::string name = new_name(fmt::format("{}_{}_{}", table.name, field.name, attribute));
  const ExpressionEmitter emitter = emitter_for(table, {name, reads}, table.lets);
  const auto [result, value] =
      reads.data ? std::pair<std::string_view, std::string>("at::Tensor", emitter.tensor(tree))
                 : result_of(tree, attribute, emitter);
  add_comment(table, field, attribute);
  define(table, {name, reads}, result, value, reads.data ? kMaybeUnused : "");

  const std::string arguments =
      those_read(reads, {"in.self_as<" + type_of(table) + ">()", "in.group_as<Group>()",
                         "in.global_as<Global>()", "*in.param", "in.params", "in.index", "in.outer",
                         "*in.name", "*in.made"});
  listing_ +=
      fmt::format("    rules.{}{}, [](const Scope&{}) {{\n      return Answer({}({}));\n    }});\n",
                  listed, reads_literal(reads), arguments.empty() ? "" : " in", name, arguments);
  return {name, reads};
}

std::string RuleFunctions::call(const Field& field, std::string_view attribute,
                                std::string_view in) const {
  const Function& function = functions_.at({&field, attribute});
  const auto member = [&](const char* name) { return fmt::format("{}.{}", in, name); };
  return fmt::format("{}({})", function.name,
                     those_read(function.reads, {"self", member("group"), member("global"),
                                                 member("param"), member("params"), member("index"),
                                                 member("outer"), member("name"), "made"}));
}

}  // namespace optstate::codegen
