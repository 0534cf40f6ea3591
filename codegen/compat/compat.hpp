#pragma once

#include "model/diagnostics.hpp"
#include "model/model.hpp"

namespace optstate::codegen {

/// Reports each change that could make `next` refuse or misread a file written under `previous`.
/// A change that it cannot prove harmless counts as breaking.
void check_compatibility(const Model& previous, const Model& next, Diagnostics& diagnostics);

}  // namespace optstate::codegen
