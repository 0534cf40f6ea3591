#include <array>

#include "model/attributes.hpp"
#include "schema/embedded.hpp"

namespace optstate::detail {
namespace {

std::string declaration_of(const FieldSpec& field) {
  constexpr std::array kTypes = {"bool",   "long",  "double", "string", "Dtype",
                                 "Tensor", "table", "Object", "Any"};
  std::string text = field.choices.empty() ? kTypes.at(static_cast<std::size_t>(field.type))
                                           : c10::str("enum {", field.choices, "}");
  if (field.container != Container::none) text = "[" + text + "]";
  if (!field.fallback.empty()) text += c10::str(" = ", field.fallback);
  std::vector<std::string> attributes;
  if (field.container > Container::list)
    attributes.push_back(
        c10::str("keys: \"", field.container == Container::int_map ? "int" : "string", "\""));
  if (field.table != nullptr && field.table->open) attributes.emplace_back("open");
  for (const codegen::AttributeRule& rule : codegen::kAttributes) {
    if (rule.text != nullptr && !(field.*rule.text).empty())
      attributes.push_back(c10::str(rule.name, ": \"", field.*rule.text, "\""));
    if (rule.flag != nullptr && field.*rule.flag) attributes.emplace_back(rule.name);
  }
  return attributes.empty() ? text : c10::str(text, " (", c10::Join(", ", attributes), ")");
}

void add_declarations(const std::string& prefix, std::span<const FieldSpec> fields,
                      Dict<std::string>& out) {
  for (const FieldSpec& field : fields) {
    const std::string name = c10::str(prefix, field.name);
    out.insert(name, declaration_of(field));
    if (field.table != nullptr) add_declarations(name + ".", field.table->fields, out);
  }
}

}  // namespace

Dict<std::string> declarations_of(const SchemaSpec& spec) {
  Dict<std::string> out;
  for (const auto& [flag, is_set] : {std::pair("ordered", spec.ordered),
                                     {"eager", spec.eager},
                                     {"first_param_only", spec.first_param_only},
                                     {"open", spec.state != nullptr && spec.state->open}}) {
    if (is_set) out["state"] += c10::str(out["state"].empty() ? "" : ", ", flag);
  }
  if (!spec.predicate.empty()) out.insert("predicate", std::string(spec.predicate));
  if (!spec.check.empty()) out.insert("check", std::string(spec.check));
  add_declarations("", spec.constants, out);
  for (const auto& [prefix, table] :
       {std::pair("group.", spec.group), {"state.", spec.state}, {"global.", spec.global}}) {
    if (table != nullptr) add_declarations(prefix, table->fields, out);
  }
  return out;
}

}  // namespace optstate::detail
