#pragma once

#include "pipeline/entries/state.hpp"

namespace optstate::detail {

/// Its dense shards, but for the parameters that it only trains.
std::vector<at::Tensor> shards_in_state_of(const Member& member);

/// Gives each of the tree's shards a place, and puts the object that stands for the whole tensor in
/// its stead. That is the live one where its memory can be filled.
void place_shards(Value& saved, const StatePlan& plan, Load& load);

}  // namespace optstate::detail
