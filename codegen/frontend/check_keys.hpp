#pragma once

#include "model/diagnostics.hpp"
#include "model/model.hpp"

namespace optstate::codegen {

/// Reports each `wire` and `was` that would not lead a load to its field.
void check_keys(const Table& table, Diagnostics& diagnostics);

}  // namespace optstate::codegen
