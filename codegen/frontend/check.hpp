#pragma once

#include "model/diagnostics.hpp"
#include "model/model.hpp"

namespace optstate::codegen {

/// Reports every misplaced attribute, clash of names and ill-typed expression.
void check_model(const Model& model, Diagnostics& diagnostics);

}  // namespace optstate::codegen
