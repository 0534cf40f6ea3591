#pragma once

#include <string>

#include "model/model.hpp"

namespace optstate::codegen {

/// The C++ header for a schema. It repeats the included tables that it uses, each behind a guard,
/// so it needs no other generated header and can be included beside any.
std::string emit_header(const Model& model);

}  // namespace optstate::codegen
