#include "frontend/deprecated.hpp"

#include <regex>

namespace optstate::codegen {

void retire_deprecated(Model& model, Diagnostics& diagnostics) {
  for (Table& table : model.tables) {
    for (Field& field : table.fields) {
      if (!field.has("deprecated")) continue;
      const std::regex mention("(^|[^.\\w])" + field.name + "\\b");
      const bool is_read = std::ranges::any_of(table.fields, [&](const Field& other) {
        return !other.has("deprecated") &&
               std::regex_search(std::string(other.text("init")), mention);
      });
      if (is_read && field.has("backfill"))
        diagnostics.error(field.attributes.at("backfill").name_at,
                          "a deprecated field is never created, so older files would lose it; move "
                          "its 'init' into the 'else' of the field that reads it");
      const auto is_among = [](const std::string& name, std::string_view names) {
        return std::ranges::count(expression::split_names(names), name) > 0;
      };
      std::erase_if(field.attributes, [&](const auto& attribute) {
        return !is_among(attribute.first, "deprecated, wire, was, keys") &&
               !(is_read && is_among(attribute.first, "shape, dtype, sparse, null_items"));
      });
      field.attributes["optional"] = field.attributes.at("deprecated");
      field.fallback.clear();
      if (is_read) continue;
      field.type = FieldType::any;
      field.table = nullptr;
      field.choices = nullptr;
      field.nullable = false;
    }
  }
}

}  // namespace optstate::codegen
