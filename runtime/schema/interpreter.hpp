// Rules that no compiler has seen: those of a schema that arrives at run time, and a binding's
// requirements.
#pragma once

#include <atomic>
#include <memory>
#include <string_view>

#include "optstate/detail/rule.hpp"

namespace optstate::detail {

/// How many more steps a schema's rules may take, in all. Null is no limit.
using WorkBudget = std::shared_ptr<std::atomic<std::int64_t>>;

class Interpreter final : public RuleSource {
 public:
  /// `schema` must outlive the formulas.
  explicit Interpreter(const SchemaSpec& schema, WorkBudget budget = {})
      : schema_(schema), budget_(std::move(budget)) {}

  Formula formula(const TableSpec& table, std::size_t slot, Attribute attribute) const override;
  Formula check() const override { return formula({}, schema_.check, Attribute::check); }
  Value fallback(const TableSpec& table, std::size_t slot) const override;

  /// Any text, read as `attribute` of a field of `table`. Throws expression::SyntaxError.
  Formula formula(const TableSpec& table, std::string_view text, Attribute attribute,
                  bool fills_tensor = false) const;

 private:
  const SchemaSpec& schema_;
  WorkBudget budget_;
};

}  // namespace optstate::detail
