#pragma once

#include "state/document.hpp"

namespace optstate::cli {

/// The whole document, or else its only dict of tensors, or else the tensors at its top level.
/// Unless it `is_quiet`, it says on stderr which part it took. Throws Error if that is in doubt.
Map weights_in(const detail::Document& document, bool is_quiet = false);

}  // namespace optstate::cli
