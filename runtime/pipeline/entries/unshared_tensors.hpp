// Large tensors that only a dict holds. Nobody can tell whether they are filled or replaced, and
// filling needs no second copy in memory, nor the time to free the first.
#pragma once

#include "pipeline/entries/state.hpp"

namespace optstate::detail {

/// Has the load fill each that fits the saved tensor in its place, and puts it into `saved`.
void fill_unshared_tensors(Value& saved, const StatePlan& plan, Load& load);

}  // namespace optstate::detail
