// The load options that Checkpoint::add() takes for one entry.
#pragma once

#include "optstate/options.hpp"

namespace optstate::detail {

/// Throws Error if it sets one that concerns a whole load.
void require_entry_options(const LoadOptions& own);

/// Lays those that differ from their defaults over the call's.
void apply_entry_options(const LoadOptions& own, LoadOptions& options);

}  // namespace optstate::detail
