// What one rank brings to an export.
#pragma once

#include "formats/huggingface/folder_writer.hpp"
#include "sharding/live_tensor.hpp"
#include "sharding/messages.hpp"

namespace optstate::detail {

struct HeldWeight {
  /// In memory, or stored and verified.
  Value tensor;
  LiveTensor about;
  /// A buffer that is no shard may differ between ranks, as BatchNorm's statistics do.
  bool is_buffer = false;
};

struct OwnWeights {
  OfferWeights offer;
  std::vector<Value> tensors;  // For each of the offer's parts.
};

/// Settles names and dtypes. Throws Error for bad settings, and for what safetensors cannot hold.
OwnWeights own_weights(const Location& directory, const std::vector<HeldWeight>& held,
                       const ExportSettings& settings);

}  // namespace optstate::detail
