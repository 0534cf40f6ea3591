// Named expressions. They are written out here, so that all later code sees only ordinary rules.
#pragma once

#include <vector>

#include "model/diagnostics.hpp"

namespace optstate::codegen {

/// Removes a table's `let` fields and returns them. Each stands in the rules of the fields below
/// it.
std::vector<Field> expand_lets(std::vector<Field>& fields, Diagnostics& diagnostics);

/// Writes out, in each nested table, the lets of the tables around it.
void expand_outer_lets(Model& model, Diagnostics& diagnostics);

}  // namespace optstate::codegen
