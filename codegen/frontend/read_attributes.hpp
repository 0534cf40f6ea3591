#pragma once

#include <functional>
#include <string>

#include "frontend/outline.hpp"
#include "model/diagnostics.hpp"

namespace optstate::codegen {

/// Copies the item's well-formed attributes into `out` and reports the others. `value_of` gives
/// an attribute's value with its escapes resolved.
void read_attributes(const OutlinedItem& item, Declaration& out, Diagnostics& diagnostics,
                     const std::function<std::string(const std::string&)>& value_of);

/// Gives each of the enum's names its value in files: its `wire`, or else the name.
void read_enum_values(const OutlinedItem& item, Enum& out, Diagnostics& diagnostics);

}  // namespace optstate::codegen
