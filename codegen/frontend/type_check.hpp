#pragma once

#include "model/diagnostics.hpp"
#include "model/model.hpp"

namespace optstate::codegen {

/// Checks every expression that the optimizer's tables hold, in the scope where it is used.
void check_expressions(const Optimizer& optimizer, Diagnostics& diagnostics);

}  // namespace optstate::codegen
