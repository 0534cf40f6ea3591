#pragma once

#include "pipeline/rotation/keeper.hpp"
#include "pipeline/run.hpp"

namespace optstate::detail {

/// For a directory that has no checkpoint to resume from. Throws an Error that says how to go on
/// if there are signs of an earlier run, or if a reader's directory does not exist.
void require_no_earlier_run(const Keeper& keeper, const Listing& listed, Language language);

}  // namespace optstate::detail
