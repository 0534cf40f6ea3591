// What a tensor in a foreign file needs beyond its place.
#pragma once

#include <set>

#include "state/tensor_info.hpp"
#include "storage/payload.hpp"

namespace optstate::detail {

/// PyTorch keeps step counts in one-element tensors, and validation needs their values.
class ElementReader {
 public:
  /// None unless `stored`, which lies in `block`, has one real element. Verifies the block.
  Element element_of(const StoredTensor& stored, const Block& block);

 private:
  std::set<std::pair<const Payload*, std::uint64_t>> verified_;
};

/// The order of dimensions decides how a step rounds, so a format that loses it records these dense
/// strides. Empty for a row-major tensor.
std::vector<std::int64_t> strides_to_record(const Value& tensor);
/// The same elements, to be loaded with those strides, unless they no longer fit the shape.
Stored with_recorded_strides(const Stored& stored, at::IntArrayRef strides);

/// Reads a tensor that was saved as a lazy conjugate or negation, and applies that.
Value resolved(const Value& stored, bool conjugate, bool negate);

}  // namespace optstate::detail
