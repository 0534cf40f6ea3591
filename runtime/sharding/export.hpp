// Writing a folder of weights, from one process or from ranks.
//
// Each file has one writer, since NFS and mounted buckets lose data when several hosts write to one
// file. The other ranks hand their slices over in scratch files, which are never synced.
#pragma once

#include "formats/huggingface/folder_writer.hpp"
#include "sharding/collective.hpp"
#include "sharding/live_tensor.hpp"

namespace optstate::detail {

struct HeldWeight {
  /// In memory, or stored and verified.
  Value tensor;
  LiveTensor about;
  /// A buffer that is no shard may differ between ranks, as BatchNorm's statistics do.
  bool is_buffer = false;
};

/// Call it inside `collective.guard()`. Returns, on rank 0, the replicas that differed.
Problems export_weights(const Location& directory, const std::vector<HeldWeight>& held,
                        const ExportSettings& settings, Collective& collective);

}  // namespace optstate::detail
