#include "model/specs.hpp"

#include <fmt/ranges.h>

#include "model/attributes.hpp"

namespace optstate::codegen {

detail::FieldSpec Specs::of(const Field& field) {
  detail::FieldSpec spec{.name = field.name,
                         .type = field.type,
                         .container = field.container,
                         .table = of(field.table),
                         .fallback = field.fallback};
  if (field.choices != nullptr) {
    spec.choices = texts_.emplace_back(fmt::format("{}", fmt::join(field.choices->values, ", ")));
  }
  for (const AttributeRule& rule : kAttributes) {
    if (rule.text != nullptr) spec.*rule.text = field.text(rule.name);
    if (rule.flag != nullptr) spec.*rule.flag = field.has(rule.name);
  }
  spec.nullable = field.nullable;
  return spec;
}

detail::SchemaSpec Specs::of(const Optimizer& optimizer) {
  std::optional<detail::WrapperSpec> wrapper;
  if (optimizer.inner)
    wrapper = {optimizer.inner->text("wire"), optimizer.state_field.text("wire"),
               optimizer.state_field.text("keys") == "pair"};
  return {.kind = optimizer.kind(),
          .version = optimizer.version,
          .group = of(optimizer.group),
          .state = of(optimizer.state),
          .global = of(optimizer.global),
          .constants = of(optimizer.constants),
          .ordered = optimizer.has("ordered"),
          .eager = optimizer.eager,
          .first_param_only = optimizer.first_param_only,
          .migrate = optimizer.text("migrate"),
          .predicate = optimizer.text("predicate"),
          .check = optimizer.text("check"),
          .wrapper = wrapper};
}

const detail::TableSpec* Specs::of(const Table* table) {
  if (table == nullptr) return nullptr;
  const detail::TableSpec spec{.fields = of(table->fields), .open = table->has("open")};
  return &tables_.emplace_back(spec);
}

std::span<const detail::FieldSpec> Specs::of(const std::vector<Field>& fields) {
  std::vector<detail::FieldSpec> specs;
  specs.reserve(fields.size());
  for (const Field& field : fields) specs.push_back(of(field));
  return field_lists_.emplace_back(std::move(specs));
}

}  // namespace optstate::codegen
