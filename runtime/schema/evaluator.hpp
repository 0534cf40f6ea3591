// Walks a rule's tree.
#pragma once

#include "expression/reads.hpp"
#include "schema/interpreter.hpp"

namespace optstate::detail {

struct Program {
  expression::Node tree;
  expression::Names names{};
  std::vector<Value> constants{};
  WorkBudget budget{};
};

/// Throws rule::Undefined.
Answer answer_of(const Program& program, Attribute attribute, const Scope& scope);

}  // namespace optstate::detail
