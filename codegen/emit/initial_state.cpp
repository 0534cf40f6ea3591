// The code does what runtime/schema/initial.cpp does for a schema that is interpreted.
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "emit/cpp_names.hpp"
#include "emit/state_code.hpp"
#include "model/specs.hpp"

namespace optstate::codegen {
namespace {

bool has_conditions(const Table& table) {
  return std::ranges::any_of(table.fields, [](const Field& field) {
    return field.has("when") || (field.table != nullptr && has_conditions(*field.table));
  });
}

class InitialStateEmitter {
 public:
  InitialStateEmitter(const Table& table, const RuleFunctions& rules)
      : table_(table), rules_(rules) {}

  std::string create() const {
    std::string body;
    for (const Field& field : table_.fields) {
      if (field.may_be_absent() && initializer(field) != "{}")
        body += "    " + member(field) + ".reset();\n";
    }
    for (const Field& first : table_.fields)
      body += first_that_is_due(alternatives_from(first, table_), /*is_new=*/true, "    ");
    return body + "    return self;\n";
  }

  std::string complete() const {
    std::string body;
    for (const Field& first : table_.fields) {
      const std::vector<const Field*> alternatives = alternatives_from(first, table_);
      std::string all_absent;
      for (const Field* field : alternatives) {
        all_absent +=
            fmt::format("{}!rule::is_set({})", all_absent.empty() ? "" : " && ", member(*field));
        if (field->table == nullptr || field->container != Container::none ||
            !has_conditions(*field->table))
          continue;
        body += fmt::format("    if (!rule::is_none({0})) complete(rule::held({0}), in);\n",
                            member(*field));
      }
      const std::string added = first_that_is_due(alternatives, /*is_new=*/false, "      ");
      if (!added.empty()) body += fmt::format("    if ({}) {{\n{}    }}\n", all_absent, added);
    }
    return body;
  }

 private:
  std::string member(const Field& field) const {
    return "self." + member_name(field, table_.fields);
  }

  std::string first_that_is_due(const std::vector<const Field*>& alternatives, bool is_new,
                                const std::string& indent) const {
    std::string lines;
    for (const Field* field : alternatives) {
      if (field->has("optional") || (!is_new && !field->has("when"))) continue;
      const bool has_value = field->is_scalar()
                                 ? field->type != FieldType::dtype || !field->fallback.empty()
                                 : field->has("default");
      if (has_value && !field->may_be_absent() && !field->has("init")) break;  // The struct has it.
      const std::string assignment = !is_new && is_left_to_class(*field)
                                         ? "rule::leave_to_library();"
                                         : fmt::format("{} = {};", member(*field), value(*field));
      const std::string start = lines.empty() ? "" : "else ";
      if (!field->has("when")) return fmt::format("{}{}{}{}\n", lines, indent, start, assignment);
      lines += if_statement(indent, fmt::format("{}if ({})", start, rules_.call(*field, "when")),
                            assignment);
    }
    return lines;
  }

  std::string value(const Field& field) const {
    if (field.container == Container::none) {
      const bool tells_none =
          field.type == FieldType::tensor && cpp_type(field) != item_type(field);
      return tells_none ? "rule::if_defined(" + item(field, "in") + ")" : item(field, "in");
    }
    if (field.has("default")) return declared_default(field);
    if (!field.has("length")) return contents_type(field) + "()";
    std::string made = item(field, "at");
    if (field.has("item_when")) {
      made = fmt::format("{0} ? {1}({2}) : {1}()", rules_.call(field, "item_when", "at"),
                         item_type(field), made);
    } else if (field.has("null_items")) {
      made = item_type(field) + "()";
    }
    return fmt::format(
        "rule::list_of<{}>({}, in, [&]([[maybe_unused]] const In& at) {{\n          return {};\n   "
        "     }})",
        contents_type(field), rules_.call(field, "length"), made);
  }

  std::string declared_default(const Field& field) const {
    return rules_.type_of(table_) + "()." + member_name(field, table_.fields);
  }

  std::string item(const Field& field, const char* in) const {
    const bool is_whole = field.container == Container::none;
    const std::string type = is_whole ? cpp_type(field) : item_type(field);
    if (field.type == FieldType::tensor) return tensor(field, in);
    if (field.type == FieldType::table)
      return fmt::format("create({}(), {})", qualified_name(*field.table), in);
    if (field.has("init"))
      return fmt::format("rule::as<{}>({})", type, rules_.call(field, "init", in));
    if (is_whole && initializer(field) != "{}") return declared_default(field);
    if (is_whole && field.nullable) return fmt::format("rule::as<{}>(None())", type);
    return field.type == FieldType::dtype ? "rule::float32" : value_type(field) + "()";
  }

  std::string tensor(const Field& field, const char* in) const {
    const auto allowed = [&](const char* attribute) {
      return field.has(attribute) ? rules_.call(field, attribute, in)
                                  : fmt::format("in.{}s()", attribute);
    };
    std::string fill = field.has("init") ? rules_.call(field, "init", in) : "0";
    const bool is_computed = field.has("init") && rules_.computes_tensor(field);
    if (is_computed) fill = fmt::format("[&](const rule::NewTensor& made) {{ return {}; }}", fill);
    const detail::Placement placement = placement_of(Specs().of(field));
    constexpr std::array kStrides = {"param", "contiguous", "saved"};
    return fmt::format("rule::{}_tensor(in.tensor, {}, {}, {}, {{Strides::{}{}}})",
                       is_computed ? "computed" : "new", allowed("shape"), allowed("dtype"), fill,
                       kStrides.at(static_cast<std::size_t>(placement.strides)),
                       placement.on_cpu ? ", /*on_cpu=*/true" : "");
  }

  const Table& table_;
  const RuleFunctions& rules_;
};

}  // namespace

std::string emit_initial_state(const Table& table, const RuleFunctions& rules) {
  const InitialStateEmitter emitter(table, rules);
  const std::string type = rules.type_of(table);
  return state_function(type, "create", type, emitter.create()) +
         state_function("void", "complete", type + "&", emitter.complete());
}

}  // namespace optstate::codegen
