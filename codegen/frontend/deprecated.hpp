#pragma once

#include "model/diagnostics.hpp"
#include "model/model.hpp"

namespace optstate::codegen {

/// Makes each `deprecated` field optional. One that no `init` reads then takes any value.
void retire_deprecated(Model& model, Diagnostics& diagnostics);

}  // namespace optstate::codegen
