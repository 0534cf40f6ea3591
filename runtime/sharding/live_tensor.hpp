// What one rank holds, under the names that all ranks share.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "optstate/named_tensors.hpp"
#include "optstate/ranks.hpp"
#include "optstate/value.hpp"
#include "state/box.hpp"

namespace optstate::detail {

struct LiveTensor {
  std::vector<std::string> names;         // Local; more than one if it is tied.
  std::vector<std::string> global_names;  // The same, unless its Shard has a name.
  c10::DimVector shape;                   // Global.
  std::optional<Box> box;                 // Nothing unless it was declared a shard.
  bool is_absent = false;                 // Other ranks hold all of it.
};

/// `ranks` may be null.
std::vector<LiveTensor> live_tensors(const NamedTensors& named, const Ranks* ranks);

/// A tree's leaf, which need be no tensor. Its place in the tree is its name on all ranks.
LiveTensor live_leaf(const std::string& name, const Value& value, const Ranks* ranks);

/// As in EntryClaims.
void add_claim(std::vector<std::int64_t>& claims, std::size_t item, const LiveTensor& tensor);

/// Nothing if this rank holds no part. Throws Error unless it lies inside the shard's shape.
std::optional<Box> box_of(const at::Tensor& local, const Shard& shard);

/// What a rank's file calls a tensor: `fc.weight[0:4, 0:3]` for a shard. So no load takes one
/// rank's file for the whole state.
std::string part_name(const std::string& name, const std::optional<Box>& box);

}  // namespace optstate::detail
