// A model's state inside another object's, as DCP's AppState has it. It follows a module's rules.
#pragma once

#include "pipeline/entries/state.hpp"

namespace optstate::detail {

/// Gives a tied weight the names that the file lacks. With `allow_unexpected`, removes the weights
/// that the model lacks, and what an optimizer had for them. Then checks or casts the dtypes of all
/// but the shards.
void fit_held_models(Value& saved, const StatePlan& plan, Load& load);

}  // namespace optstate::detail
