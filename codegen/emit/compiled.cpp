#include "emit/compiled.hpp"

#include <fmt/format.h>

#include <set>

#include "emit/cpp_names.hpp"
#include "emit/state_code.hpp"

namespace optstate::codegen {
namespace {

std::string emit_flatten(const Table* table, const RuleFunctions& rules) {
  if (table == nullptr || (table->fields.empty() && !table->has("open"))) {
    return fmt::format(
        "  static void flatten(const {0}&, Record&) {{}}\n  static void unflatten(Record&, {0}&) "
        "{{}}\n\n",
        table == nullptr ? "NoFields" : rules.type_of(*table));
  }
  std::string puts;
  std::string takes;
  for (const Field& field : table->fields) {
    const std::string arguments = fmt::format("({}, self.{});\n", string_literal(field.name),
                                              member_name(field, table->fields));
    puts += "    out.put" + arguments;
    takes += "    in.take" + arguments;
  }
  if (table->has("open")) {
    puts += "    out.extra = self.extra;\n";
    takes += "    self.extra = std::move(in.extra);\n";
  }
  return fmt::format(
      "  static void flatten(const {0}& self, Record& out) {{\n{1}  }}\n\n"
      "  static void unflatten(Record& in, {0}& self) {{\n{2}  }}\n\n",
      rules.type_of(*table), puts, takes);
}

}  // namespace

std::string emit_compiled(const Optimizer& optimizer) {
  const RuleFunctions rules(optimizer);
  std::string body = rules.definitions();
  std::set<const Table*> seen;
  for (const Table* scope : {optimizer.global, optimizer.group, optimizer.state}) {
    if (seen.insert(scope).second) body += emit_flatten(scope, rules);
  }
  std::vector<const Table*> state_tables;
  add_tables(optimizer.state, state_tables);
  for (const Table* table : state_tables)
    body += emit_validation(*table, rules) + emit_initial_state(*table, rules);
  if (optimizer.state == nullptr) {
    body += state_function("bool", "validate", "NoFields", "    return true;\n") +
            state_function("NoFields", "create", "NoFields", "    return self;\n") +
            state_function("void", "complete", "NoFields", "");
  }
  return fmt::format(
      "OPTSTATE_BEGIN_RULES\n"
      "template <class Lazy>\nstruct optstate::detail::Compiled<{0}, Lazy> {{\n"
      "  using Constants = {0};\n  using Group = Constants::Group;\n  using State = "
      "Constants::State;\n"
      "  using Global = Constants::Global;\n"
      "  using In = Surroundings<Constants>;\n"
      "  static constexpr bool kReadsParams = {1};\n"
      "  static constexpr bool kReadsName = {4};\n\n"
      "{2}  static void list_rules([[maybe_unused]] CompiledRules& rules) {{\n{3}  }}\n}};\n"
      "OPTSTATE_END_RULES\n",
      qualified_name(optimizer), rules.reads().params, body, rules.listing(), rules.reads().name);
}

}  // namespace optstate::codegen
