#include "frontend/build_model.hpp"

#include <flatbuffers/idl.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <set>

#include "frontend/lets.hpp"
#include "frontend/misspellings.hpp"
#include "frontend/read_attributes.hpp"

namespace optstate::codegen {
namespace {

namespace fb = flatbuffers;

constexpr std::string_view kOptimizerType = "optstate.Optimizer";

std::string qualified(const fb::Definition& definition) {
  return definition.defined_namespace->GetFullyQualifiedName(definition.name);
}

std::string string_expression(std::string_view text) {
  std::string quoted = "'";
  for (const char c : text) {
    if (c == '\'' || c == '\\') quoted += '\\';
    quoted += c;
  }
  return quoted + "'";
}

std::string default_expression(const fb::FieldDef& definition, const Field& field) {
  const std::string& constant = definition.value.constant;
  if (definition.IsScalarOptional()) return "None";
  if (field.container != Container::none) return "[]";
  if (const fb::EnumDef* choices = definition.value.type.enum_def) {
    const std::string& name = choices->FindByValue(constant)->name;
    if (field.choices == nullptr) return name;  // A dtype.
    const std::vector<std::string>& names = field.choices->names;
    return string_expression(field.choices->values[std::ranges::find(names, name) - names.begin()]);
  }
  if (field.type == FieldType::string) return string_expression(constant);
  if (field.type == FieldType::boolean) return constant == "0" ? "False" : "True";
  if (field.type == FieldType::integer) {
    return constant == "-9223372036854775808" ? "-9223372036854775807 - 1" : constant;
  }
  const std::string number = fmt::format("{}", std::strtod(constant.c_str(), nullptr));
  return number.find_first_of(".en") == std::string::npos ? number + ".0" : number;
}

class ModelBuilder {
 public:
  ModelBuilder(const fb::Parser& parser, const Outline& outline, Model& model,
               Diagnostics& diagnostics)
      : parser_(parser), outline_(outline), model_(model), diagnostics_(diagnostics) {}

  void run() {
    for (const fb::EnumDef* definition : parser_.enums_.vec) {
      if (is_own(*definition) && !definition->is_union && !is_dtype(definition))
        enum_for(*definition);
    }
    for (const fb::StructDef* definition : parser_.structs_.vec) {
      if (definition->predecl || !is_own(*definition) || builtin_type(*definition)) continue;
      if (definition->attributes.Lookup("optimizer") != nullptr) {
        add_optimizer(*definition);
      } else if (!definition->fixed) {
        table_for(*definition, {});
      }
    }
  }

 private:
  bool is_own(const fb::Definition& definition) const {
    const auto found = outline_.find(qualified(definition));
    return found != outline_.end() && found->second.name.at.source == &model_.sources.front();
  }

  static std::optional<FieldType> builtin_type(const fb::StructDef& definition) {
    const std::string name = qualified(definition);
    if (name == "optstate.Tensor") return FieldType::tensor;
    if (name == "optstate.Object") return FieldType::object;
    if (name == "optstate.Any" || name == kOptimizerType) return FieldType::any;
    return std::nullopt;
  }

  static bool is_dtype(const fb::EnumDef* definition) {
    return definition != nullptr && qualified(*definition) == "optstate.Dtype";
  }

  static bool is_inner(const fb::FieldDef& definition) {
    const fb::StructDef* const type = definition.value.type.struct_def;
    return type != nullptr && qualified(*type) == kOptimizerType;
  }

  void declare(const fb::Definition& definition, const OutlinedItem& item, Declaration& out) {
    out.name = definition.name;
    out.doc = definition.doc_comment;
    out.at = item.name.at;
    read_attributes(item, out, diagnostics_, [&](const std::string& name) {
      return definition.attributes.Lookup(name)->constant;
    });
  }

  void declare_type(const fb::Definition& definition, TypeDeclaration& out) {
    declare(definition, outline_.at(qualified(definition)), out);
    out.scope = definition.defined_namespace->components;
  }

  const Enum* enum_for(const fb::EnumDef& definition) {
    const auto [slot, is_new] = enums_.try_emplace(&definition);
    if (is_new) {
      Enum& converted = model_.enums.emplace_back();
      declare_type(definition, converted);
      for (const fb::EnumVal* value : definition.Vals()) converted.names.push_back(value->name);
      read_enum_values(outline_.at(qualified(definition)), converted, diagnostics_);
      slot->second = &converted;
    }
    return slot->second;
  }

  // Returns false, with an error reported, for a type that the language does not have.
  bool read_type(fb::Type type, const SchemaToken& spelling, Field& field) {
    const auto refuse = [&](std::string_view why) {
      diagnostics_.error(spelling.at, why);
      return false;
    };
    if (fb::IsVector(type)) {
      const std::string_view keys = field.text("keys");
      field.container = keys == "int" ? Container::int_map : Container::string_map;
      if (keys.empty()) field.container = Container::list;
      type = type.VectorType();
    }
    if (type.base_type == fb::BASE_TYPE_UNION) {
      return refuse("unions are not supported; give several fields the same 'wire' name");
    }
    if (type.base_type == fb::BASE_TYPE_ULONG) return refuse("integers are int64; write 'long'");
    if (type.struct_def == nullptr) {
      field.type = FieldType::string;
      if (is_dtype(type.enum_def)) {
        field.type = FieldType::dtype;
      } else if (type.enum_def != nullptr) {
        if (type.enum_def->attributes.Lookup("bit_flags") != nullptr) {
          return refuse("bit flags are not supported; use one bool for each");
        }
        field.choices = enum_for(*type.enum_def);
      } else if (fb::IsBool(type.base_type)) {
        field.type = FieldType::boolean;
      } else if (fb::IsScalar(type.base_type)) {
        field.type = fb::IsFloat(type.base_type) ? FieldType::real : FieldType::integer;
      }
      return true;
    }
    if (type.struct_def->predecl) {
      report_unknown_type(spelling, outline_, diagnostics_);
      return false;
    }
    if (type.struct_def->fixed) return refuse("structs are not supported; declare a table");
    field.type = builtin_type(*type.struct_def).value_or(FieldType::table);
    if (field.type == FieldType::table) field.table = table_for(*type.struct_def, spelling.at);
    return field.type != FieldType::table || field.table != nullptr;
  }

  std::vector<Field> read_fields(const fb::StructDef& table) {
    std::vector<Field> fields;
    for (const fb::FieldDef* definition : table.fields.vec) {
      const auto found = outline_.find(qualified(table) + "." + definition->name);
      if (found == outline_.end()) continue;  // The hidden tag of a union.
      const OutlinedItem& item = found->second;
      Field& field = fields.emplace_back();
      declare(*definition, item, field);
      if (!read_type(definition->value.type, item.type, field)) {
        // Kept as a bare value, so that its uses add no errors of their own.
        field.type = FieldType::any;
        field.attributes.clear();
      } else if (item.has_default) {
        field.fallback = default_expression(*definition, field);
      }
      if (field.has("default") && field.container == Container::list)
        field.fallback = field.text("default");
      if (field.has("item_when"))
        field.attributes.try_emplace(
            "null_items", Attribute{"None", field.attributes.at("item_when").name_at, field.at});
      if (is_inner(*definition) &&
          (table.attributes.Lookup("optimizer") == nullptr || field.container != Container::none))
        diagnostics_.error(
            item.type.at,
            "an optstate.Optimizer is one field of the table that has the 'optimizer' attribute");
      field.nullable = field.has("nullable") || definition->IsScalarOptional();
    }
    return fields;
  }

  const Table* table_for(const fb::StructDef& definition, Location use) {
    const auto [slot, is_new] = tables_.try_emplace(&definition);
    if (!is_new) {
      if (slot->second == nullptr) {
        diagnostics_.error(use, fmt::format("table '{}' contains itself", definition.name));
      }
      return slot->second;
    }
    Table table;
    declare_type(definition, table);
    std::vector<Field> declared = read_fields(definition);
    table.lets = expand_lets(declared, diagnostics_);
    table.fields = splice_mixins(declared);
    for (Field& field : table.fields) {
      field.has_alternatives = std::ranges::count(table.fields, field.wire(), &Field::wire) > 1;
    }
    return slot->second = &model_.tables.emplace_back(std::move(table));
  }

  // A table's own field overrides a mixed-in one of the same name, and takes its place.
  std::vector<Field> splice_mixins(const std::vector<Field>& declared) {
    const auto is_mixin = [](const Field& f) {
      return f.has("mixin") && f.table != nullptr && f.container == Container::none;
    };
    std::vector<Field> fields;
    std::set<std::string> placed;
    for (const Field& field : declared) {
      if (!is_mixin(field)) {
        if (placed.insert(field.name).second) fields.push_back(field);
        continue;
      }
      if (field.attributes.size() > 1) {
        diagnostics_.error(field.at, "a mix-in takes no other attribute");
      }
      for (const Field& mixed : field.table->fields) {
        const auto own = std::ranges::find_if(
            declared, [&](const Field& f) { return f.name == mixed.name && !is_mixin(f); });
        if (placed.insert(mixed.name).second) {
          fields.push_back(own == declared.end() ? mixed : *own);
        } else if (own == declared.end()) {
          diagnostics_.error(field.at, fmt::format("two mix-ins declare '{}'", mixed.name));
        }
      }
    }
    return fields;
  }

  void add_optimizer(const fb::StructDef& definition) {
    Optimizer optimizer;
    declare_type(definition, optimizer);
    if (optimizer.has("version"))
      optimizer.version = std::stoll(std::string(optimizer.text("version")), nullptr, 0);
    const std::vector<std::string> scopes = {"group", "state", "global"};
    for (Field& field : read_fields(definition)) {
      const bool is_scope = std::ranges::find(scopes, field.name) != scopes.end();
      if (is_scope && field.table != nullptr && field.container == Container::none) {
        if (field.name == "group") optimizer.group = field.table;
        if (field.name == "global") optimizer.global = field.table;
        if (field.name == "state") {
          optimizer.state = field.table;
          optimizer.eager = field.attributes.erase("eager") > 0;
          optimizer.first_param_only = field.attributes.erase("first_param_only") > 0;
          optimizer.state_field = field;
          for (const char* of_wrapper : {"wire", "keys"}) field.attributes.erase(of_wrapper);
        }
      } else if (!is_scope && is_inner(*definition.fields.Lookup(field.name))) {
        if (optimizer.inner) diagnostics_.error(field.at, "a wrapper has one optimizer inside it");
        optimizer.inner = field;
        field.attributes.erase("wire");
      } else if (!is_scope && field.is_scalar() && !field.fallback.empty() && !field.nullable) {
        optimizer.constants.push_back(field);
      } else if (field.has("let")) {
        diagnostics_.error(field.at, "a 'let' belongs in the table whose rules use it");
        continue;
      } else {
        diagnostics_.error(field.at,
                           "an optimizer holds the tables 'group', 'state' and 'global', constants "
                           "with values, and an optstate.Optimizer" +
                               (is_scope ? "" : did_you_mean(field.name, scopes)));
        continue;
      }
      for (const auto& [name, attribute] : field.attributes) {
        diagnostics_.error(attribute.name_at,
                           fmt::format("'{}' does not apply to '{}'", name, field.name));
      }
    }
    if (definition.fields.Lookup("group") == nullptr) {
      diagnostics_.error(optimizer.at, "an optimizer needs a 'group' table for its options");
    }
    model_.optimizers.push_back(std::move(optimizer));
  }

  const fb::Parser& parser_;
  const Outline& outline_;
  Model& model_;
  Diagnostics& diagnostics_;
  std::map<const fb::EnumDef*, const Enum*> enums_;
  std::map<const fb::StructDef*, const Table*> tables_;  // Null while being converted.
};

}  // namespace

void build_model(const fb::Parser& parser, const Outline& outline, Model& model,
                 Diagnostics& diagnostics) {
  ModelBuilder(parser, outline, model, diagnostics).run();
}

}  // namespace optstate::codegen
