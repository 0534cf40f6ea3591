// One attempt to make a local step an ordinary checkpoint of the directory.
#pragma once

#include "pipeline/rotation/keeper.hpp"
#include "pipeline/tiers/local_folder.hpp"
#include "sharding/collective.hpp"

namespace optstate::detail {

/// Collective. Copies the first of rank 0's `waiting` steps that waits on every rank, and sets
/// `chosen` as soon as that is known. `damaged` are the directory's steps that a resume passed
/// over.
void copy_durably(const std::vector<Pin>& waiting, Pin& chosen, LocalFolder& folder, Keeper& keeper,
                  std::set<std::int64_t> damaged, Collective& collective);

/// On rank 0: whether the directory's checkpoint of that step is this very save.
bool is_durable(const LocalStep& step, const LocalFolder& folder, const Keeper& keeper);

}  // namespace optstate::detail
