// Writing a folder of weights, from one process or from ranks.
//
// Each file has one writer, since NFS and mounted buckets lose data when several hosts write to one
// file. The other ranks hand their slices over in scratch files, which are never synced.
#pragma once

#include "sharding/collective.hpp"
#include "sharding/export_offer.hpp"

namespace optstate::detail {

/// Call it inside `collective.guard()`. Returns, on rank 0, the replicas that differed.
Problems export_weights(const Location& directory, const std::vector<HeldWeight>& held,
                        const ExportSettings& settings, Collective& collective);

}  // namespace optstate::detail
