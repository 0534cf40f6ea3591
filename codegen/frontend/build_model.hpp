#pragma once

#include "frontend/outline.hpp"
#include "model/diagnostics.hpp"
#include "model/model.hpp"

namespace flatbuffers {
class Parser;
}

namespace optstate::codegen {

/// Converts what the schema's own file declares, and all that this uses. The only code that
/// reads the parser's structs, which are no stable interface.
void build_model(const flatbuffers::Parser& parser, const Outline& outline, Model& model,
                 Diagnostics& diagnostics);

}  // namespace optstate::codegen
