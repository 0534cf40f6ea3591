// The attributes that the prelude declares: where each may stand and what it takes.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "optstate/detail/spec.hpp"

namespace optstate::codegen {

enum class Takes : std::uint8_t { nothing, integer, text, words, expression };

enum class Target : std::uint8_t {
  optimizer,
  state_scope,
  table,
  field,
  integer,
  number,
  scalar,
  scalar_or_tensor,
  tensor,
  object,
  list,
  nested_table,
};

struct AttributeRule {
  std::string_view name;
  Target target;
  Takes takes;
  std::string_view words{};  // The only values allowed, if there is such a list.
  // Where a field's attribute lands in the generated rules, and what that member is called.
  std::string_view detail::FieldSpec::* text{};
  bool detail::FieldSpec::* flag{};
  std::string_view member = name;
};

// Field attributes are in FieldSpec's order, which designated initializers must follow.
inline constexpr auto kAttributes = [] {
  using enum Takes;
  using F = detail::FieldSpec;
  return std::to_array<AttributeRule>({
      {"optimizer", Target::optimizer, text},
      {"version", Target::optimizer, integer},
      {"migrate", Target::optimizer, text},
      {"predicate", Target::optimizer, text},
      {"ordered", Target::optimizer, nothing},
      {"eager", Target::state_scope, nothing},
      {"first_param_only", Target::state_scope, nothing},
      {"open", Target::table, nothing},
      {"mixin", Target::nested_table, nothing},
      {"let", Target::field, expression},
      {"default", Target::list, text},
      {"keys", Target::list, text, "string, int, pair"},
      {"wire", Target::field, text, {}, &F::wire},
      {"was", Target::field, text, {}, &F::was},
      {"when", Target::field, expression, {}, &F::when},
      {"check", Target::field, expression, {}, &F::check},
      {"init", Target::scalar_or_tensor, expression, {}, &F::init},
      {"form", Target::number, text, "number, tensor", &F::form},
      {"class", Target::object, text, {}, &F::class_name, {}, "class_name"},
      {"shape", Target::tensor, expression, {}, &F::shape},
      {"dtype", Target::tensor, expression, {}, &F::dtype},
      {"device", Target::scalar_or_tensor, text, "param, cpu", &F::device},
      {"strides", Target::tensor, text, "param, contiguous, saved", &F::strides},
      {"length", Target::list, expression, {}, &F::length},
      {"null_items", Target::list, text, "None, []", &F::null_items},
      {"counter", Target::integer, nothing, {}, {}, &F::counter},
      {"optional", Target::field, nothing, {}, {}, &F::optional},
      {"nullable", Target::field, nothing, {}, {}, &F::nullable},
      {"backfill", Target::field, nothing, {}, {}, &F::backfill},
      {"hint", Target::scalar, nothing, {}, {}, &F::hint},
      {"sparse", Target::tensor, nothing, {}, {}, &F::sparse},
      {"values", Target::tensor, words, "finite, non_negative, positive", &F::values},
      {"item_when", Target::list, expression, {}, &F::item_when},
      {"initialize", Target::field, nothing, {}, {}, &F::initialize},
      {"deprecated", Target::field, nothing, {}, {}, &F::deprecated},
      {"setting", Target::scalar, nothing, {}, {}, &F::setting},
  });
}();

constexpr const AttributeRule* find_attribute(std::string_view name) {
  for (const AttributeRule& rule : kAttributes) {
    if (rule.name == name) return &rule;
  }
  return nullptr;
}

}  // namespace optstate::codegen
