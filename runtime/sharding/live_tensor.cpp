#include "sharding/live_tensor.hpp"

#include "optstate/detail/access.hpp"
#include "state/failure.hpp"
#include "state/tensor_info.hpp"

namespace optstate::detail {

std::optional<Box> box_of(const at::Tensor& local, const Shard& shard) {
  if (shard.offsets.empty() && local.numel() == 0) return std::nullopt;
  Box box{{shard.offsets.begin(), shard.offsets.end()}, c10::DimVector(local.sizes())};
  if (!lies_in(box, shard.shape)) {
    fail(Code::usage, "a box of ", local.sizes(), " at ", shape_text(shard.offsets),
         " does not lie inside ", shape_text(shard.shape));
  }
  checked_byte_span(local.scalar_type(), shard.shape, row_major_strides(shard.shape));
  return box;
}

std::vector<LiveTensor> live_tensors(const NamedTensors& named, const Ranks* ranks) {
  std::vector<LiveTensor> tensors;
  ska::flat_hash_map<const void*, std::size_t> positions;
  for (const auto& [name, tensor] : named.items) {
    if (!tensor.defined()) continue;
    const void* const identity = tensor.unsafeGetTensorImpl();
    const auto [position, is_new] = positions.emplace(identity, tensors.size());
    LiveTensor& live = is_new ? tensors.emplace_back() : tensors[position->second];
    const bool declared = ranks != nullptr && Access::shards(*ranks).contains(identity);
    const Shard* const shard = declared ? &Access::shards(*ranks).at(identity).second : nullptr;
    live.names.push_back(name);
    if (!declared || shard->name.empty()) {
      live.global_names.push_back(name);
    } else if (is_new) {
      live.global_names.push_back(shard->name);
    }
    live.shape = c10::DimVector(declared ? at::IntArrayRef(shard->shape) : tensor.sizes());
    if (declared) live.box = box_of(tensor, *shard);
    live.is_absent = declared && !live.box;
  }
  return tensors;
}

LiveTensor live_leaf(const std::string& name, const Value& value, const Ranks* ranks) {
  const auto* const tensor = value.get_if<at::Tensor>();
  LiveTensor leaf = tensor ? live_tensors({{name, *tensor}}, ranks).front() : LiveTensor();
  leaf.names = leaf.global_names = {name};
  return leaf;
}

void add_claim(std::vector<std::int64_t>& claims, std::size_t item, const LiveTensor& tensor) {
  if (tensor.is_absent) return;
  claims.insert(claims.end(),
                {static_cast<std::int64_t>(item), tensor.box ? std::ssize(tensor.shape) : -1});
  if (!tensor.box) return;
  for (const c10::DimVector* list : {&tensor.shape, &tensor.box->offsets, &tensor.box->sizes})
    claims.insert(claims.end(), list->begin(), list->end());
}

std::string part_name(const std::string& name, const std::optional<Box>& box) {
  return box ? name + box_text(*box) : name;
}

}  // namespace optstate::detail
