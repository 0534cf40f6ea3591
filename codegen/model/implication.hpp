// Sound but incomplete reasoning about rules: `true` is a proof, `false` may be a failure to find
// one. It knows logic and comparisons with constants.
#pragma once

#include <string>

#include "expression/expression.hpp"

namespace optstate::codegen {

/// Whether `conclusion` holds wherever `premise` does.
bool implies(const expression::Node& premise, const expression::Node& conclusion);

/// Whether `condition` is false when the field `name` has the constant `value`.
bool refutes(const std::string& name, const expression::Node& value,
             const expression::Node& condition);

/// Whether the shape or dtype pattern `wide` accepts all that `narrow` does.
bool covers(const expression::Node& wide, const expression::Node& narrow);

}  // namespace optstate::codegen
