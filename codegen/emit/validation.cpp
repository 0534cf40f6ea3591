// The code may refuse what is valid, such as a leftover, since the library then looks again. It
// must never accept what the library would refuse.
#include <fmt/format.h>

#include <algorithm>

#include "emit/cpp_names.hpp"
#include "emit/state_code.hpp"

namespace optstate::codegen {
namespace {

// Whether a key may be read as another field than the one that wrote it, or before a field that its
// rules read. Only the library can judge that.
bool has_tangled_keys(const Table& table) {
  return std::ranges::any_of(table.fields, [&](const Field& field) {
    const std::vector<const Field*> all = alternatives_from(field, table);
    if (!all.empty() && all.back() != &field + all.size() - 1) return true;
    return std::ranges::any_of(expression::split_names(field.text("was")),
                               [&](const std::string& alias) {
                                 return std::ranges::any_of(table.fields, [&](const Field& other) {
                                   return expression::matches_key(
                                       expression::parse_wire_name(alias).key, other.wire().key);
                                 });
                               });
  });
}

class ValidationEmitter {
 public:
  ValidationEmitter(const Table& table, const RuleFunctions& rules)
      : table_(table), rules_(rules) {}

  std::string body() {
    if (has_tangled_keys(table_)) return "    return false;\n";
    for (const Field& first : table_.fields) {
      const std::vector<const Field*> alternatives = alternatives_from(first, table_);
      if (alternatives.size() == 1) presence(first);
      if (alternatives.size() > 1) choice(alternatives);
      contents(first);
    }
    if (table_.has("open")) refuse_if("!self.extra.empty()");
    for (const Field& field : table_.fields) {
      if (field.has("check")) refuse_if(if_held(field) + "!" + rules_.call(field, "check"));
    }
    return body_ + "    return true;\n";
  }

 private:
  void refuse_if(const std::string& condition) {
    body_ += if_statement("    ", "if (" + condition + ")", "return false;");
  }

  std::string member(const Field& field) const {
    return "self." + member_name(field, table_.fields);
  }
  std::string if_held(const Field& field) const {
    return can_be_empty(field) ? "!rule::is_none(" + member(field) + ") && " : "";
  }

  void presence(const Field& field) {
    const std::string is_set = "rule::is_set(" + member(field) + ")";
    const bool takes_none = field.nullable || field.type == FieldType::any;
    if (field.has("when")) {
      const std::string due = rules_.call(field, "when");
      refuse_if(field.has("optional") ? "!" + due + " && " + is_set : due + " != " + is_set);
    } else if (can_be_empty(field) && !field.has("optional") && !takes_none) {
      refuse_if("!" + is_set);
    }
  }

  // The first alternative that is due must be the one that is set.
  void choice(const std::vector<const Field*>& alternatives) {
    std::string none_earlier;
    for (const Field* field : alternatives) {
      const std::string due = field->has("when") ? rules_.call(*field, "when") : "true";
      refuse_if(fmt::format("({}{}) ? rule::is_none({}) : rule::is_set({})", none_earlier, due,
                            member(*field), member(*field)));
      none_earlier += "!" + due + " && ";
    }
  }

  // Empty if every value of its type fits.
  std::string misfit(const Field& field, const std::string& item, const char* in) const {
    const auto allowed = [&](const char* attribute) {
      return field.has(attribute) ? rules_.call(field, attribute, in)
                                  : fmt::format("in.param.{}", attribute);
    };
    if (field.has("values")) return "true";  // The library reads the elements.
    if (field.type == FieldType::tensor)
      return fmt::format("!rule::fits({}, {}, {}{})", item, allowed("shape"), allowed("dtype"),
                         field.has("sparse") ? ", /*may_be_sparse=*/true" : "");
    if (field.type == FieldType::table) return fmt::format("!validate({}, {})", item, in);
    if (field.type == FieldType::object)
      return fmt::format("!rule::is_object({}, {})", item, string_literal(field.text("class")));
    if (field.choices != nullptr) return fmt::format("rule::name_of({}).empty()", item);
    return field.has("counter") ? item + " < 0" : "";
  }

  void contents(const Field& field) {
    const std::string value =
        can_be_empty(field) ? "rule::known(" + member(field) + ")" : member(field);
    if (field.container == Container::none) {
      if (const std::string fault = misfit(field, value, "in"); !fault.empty())
        refuse_if(if_held(field) + fault);
      return;
    }
    if (field.text("wire") == "*" || field.wire().is_numbered()) return refuse_if("true");
    if (field.has("length"))
      refuse_if(fmt::format("{}std::ssize({}) != {}", if_held(field), value,
                            rules_.call(field, "length")));
    const bool has_gaps = field.has("null_items");
    std::string fault = misfit(field, has_gaps ? "rule::known(item)" : "item", "at");
    if (has_gaps && !fault.empty()) fault.insert(0, "!rule::is_none(item) && ");
    if (field.has("item_when"))
      fault = rules_.call(field, "item_when", "at") + " == rule::is_none(item)" +
              (fault.empty() ? "" : " || (" + fault + ")");
    if (fault.empty()) return;
    refuse_if(
        fmt::format("{}rule::any_item({}, in, [&]([[maybe_unused]] const {}& item, "
                    "[[maybe_unused]] const In& at) "
                    "{{\n          return {};\n        }})",
                    if_held(field), value, item_type(field), fault));
  }

  const Table& table_;
  const RuleFunctions& rules_;
  std::string body_;
};

}  // namespace

std::string emit_validation(const Table& table, const RuleFunctions& rules) {
  return state_function("bool", "validate", "const " + rules.type_of(table) + "&",
                        ValidationEmitter(table, rules).body());
}

}  // namespace optstate::codegen
