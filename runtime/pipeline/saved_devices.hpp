// A tensor in a dict or a struct has no parameter to follow, so its entry records its device.
#pragma once

#include <map>
#include <vector>

#include "pipeline/participant.hpp"

namespace optstate::detail {

/// The device that each stored tensor is loaded onto, if that is not the CPU.
using Homes = std::map<const StoredTensor*, at::Device>;

/// Adds a key to a Map that holds tensors on devices. Without an index, all ranks record the same.
void record_devices(Value& entry, bool with_index);

/// Removes that key. A tensor gets its saved device, unless the `members` show that this run has
/// moved to another, or this machine lacks it.
Homes take_saved_devices(Value& entry, const std::vector<Member>& members);

/// Gives each tensor of `saved` the device of the one in the same place of `live`.
void follow_live_devices(const Value& saved, const Value& live, Homes& homes);

}  // namespace optstate::detail
