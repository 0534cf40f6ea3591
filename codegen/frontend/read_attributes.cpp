#include "frontend/read_attributes.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "model/attributes.hpp"

namespace optstate::codegen {
namespace {

std::string unknown_attribute(const std::string& name) {
  if (name == "required") return "'required' is not needed: a field with no default is required";
  if (name == "id") return "'id' has no effect: fields are matched by name";
  std::vector<std::string> known;
  known.reserve(kAttributes.size());
  for (const AttributeRule& rule : kAttributes) known.emplace_back(rule.name);
  return fmt::format("unknown attribute '{}'{}", name, did_you_mean(name, known));
}

// What is wrong with the value, or nothing.
std::string value_fault(const AttributeRule& rule, std::string_view spelling,
                        const std::string& value) {
  const bool quoted = spelling.starts_with('"') || spelling.starts_with('\'');
  if (rule.takes == Takes::nothing) return spelling.empty() ? "" : "takes no value";
  if (rule.takes == Takes::integer) {
    const bool digits = spelling.find_first_not_of("0123456789") == std::string_view::npos;
    const bool fits = !spelling.empty() && spelling.size() < 10 && spelling[0] != '0';
    return digits && fits ? "" : "takes a whole number from 1 up";
  }
  const std::vector<std::string> words = expression::split_names(rule.words);
  for (const std::string& word :
       rule.takes == Takes::words ? expression::split_names(value) : std::vector{value}) {
    if (words.empty() || std::ranges::count(words, word) > 0) continue;
    return fmt::format("takes {} of: {}{}", rule.takes == Takes::words ? "some" : "one", rule.words,
                       did_you_mean(word, words));
  }
  return quoted && !value.empty() ? "" : "takes a value in quotes";
}

// Messages quote a rule, so its indentation goes.
void join_lines(Attribute& rule) {
  Attribute joined{"", rule.name_at, rule.value_at};
  bool is_quoted = false;
  for (std::size_t i = 0; i < rule.value.size(); ++i) {
    const char c = rule.value[i];
    is_quoted = is_quoted != (c == '\'');
    if (c == ' ' && !is_quoted && (joined.value.empty() || joined.value.back() == ' ')) continue;
    joined.value += c;
    joined.origins.push_back(rule.location_of(i));
  }
  if (joined.value.ends_with(' ')) joined.value.pop_back();
  rule = std::move(joined);
}

}  // namespace

void read_attributes(const OutlinedItem& item, Declaration& out, Diagnostics& diagnostics,
                     const std::function<std::string(const std::string&)>& value_of) {
  for (const OutlinedAttribute& attribute : item.attributes) {
    const std::string name(attribute.name.text);
    const AttributeRule* const rule = find_attribute(name);
    if (rule == nullptr) {
      diagnostics.error(attribute.name.at, unknown_attribute(name));
      continue;
    }
    if (out.has(name)) {
      diagnostics.error(attribute.name.at, fmt::format("'{}' is given twice", name));
      continue;
    }
    const std::string_view spelling = attribute.value.text;
    const std::string value = spelling.empty() ? "" : value_of(name);
    const Location at = spelling.empty() ? attribute.name.at : attribute.value.at;
    if (const std::string fault = value_fault(*rule, spelling, value); !fault.empty()) {
      diagnostics.error(at, fmt::format("'{}' {}", name, fault));
      continue;
    }
    Attribute& read = out.attributes[name] = {value, attribute.name.at, {at.source, at.offset + 1}};
    if (rule->takes == Takes::expression && spelling.find('\n') != std::string_view::npos)
      join_lines(read);
  }
}

void read_enum_values(const OutlinedItem& item, Enum& out, Diagnostics& diagnostics) {
  for (const std::string& name : out.names) {
    std::string value = name;
    Location at = out.at;
    for (const OutlinedItem& declared : item.values) {
      if (declared.name.text != name) continue;
      at = declared.name.at;
      for (const auto& [attribute, quoted] : declared.attributes) {
        value = quoted.text.starts_with('"') ? quoted.text.substr(1, quoted.text.size() - 2) : "";
        if (attribute.text != "wire") {
          diagnostics.error(attribute.at, "an enum's value takes only 'wire'");
        } else if (expression::split_names(value) != std::vector{value} ||
                   value.find('\\') != std::string::npos) {
          diagnostics.error(
              attribute.at,
              "this takes text in quotes, with no comma, backslash or space at its ends");
        }
      }
    }
    if (std::ranges::count(out.values, value) > 0)
      diagnostics.error(at, fmt::format("two values are saved as '{}'", value));
    out.values.push_back(value);
  }
}

}  // namespace optstate::codegen
