#pragma once

#include "cli/commands.hpp"
#include "state/document.hpp"

namespace optstate::cli {

/// The whole document, or else its only dict of tensors, or else the tensors at its top level.
/// It notes which part it took. Throws Error if that is in doubt.
Map weights_in(const detail::Document& document, const Arguments& arguments);

}  // namespace optstate::cli
