#include "pipeline/entries/shard_leaves.hpp"

#include <unordered_map>
#include <unordered_set>

#include "pipeline/load/unmatched.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

// The memory of the object's own tensors that nothing else in the run is saved from. An average
// may start as a view of the weights, and must not be filled through them.
std::unordered_set<const void*> memory_to_fill(const StatePlan& plan, const Run& run) {
  std::unordered_map<const void*, int> uses;
  for (const Member& member : run.members) {
    const bool is_by_name =
        member.about.role == Role::module || member.about.role == Role::optimizer;
    const NamedTensors named = is_by_name ? member.about.tensors() : NamedTensors();
    for (const auto& [name, tensor] : named.items) {
      if (tensor.defined() && is_plain_dense(tensor)) ++uses[tensor.const_data_ptr()];
    }
    for (const at::Tensor& shard : shards_in_state_of(member)) ++uses[shard.const_data_ptr()];
  }
  std::unordered_set<const void*> memory;
  for (const at::Tensor& kept : plan.kept) {
    if (is_plain_dense(kept) && uses[kept.const_data_ptr()] <= 1)
      memory.insert(kept.const_data_ptr());
  }
  return memory;
}

// Undefined for a shard that was declared, and so is a plain tensor.
at::Tensor whole_of(const at::Tensor& local, const Run& run) {
  for (const Member& member : run.members) {
    const auto part = member.about.shards.find(local.unsafeGetTensorImpl());
    if (part != member.about.shards.end()) return part->second.whole;
  }
  return {};
}

}  // namespace

std::vector<at::Tensor> shards_in_state_of(const Member& member) {
  if (member.about.role != Role::state || member.about.shards.empty()) return {};
  std::unordered_set<const void*> trained;
  const NamedTensors params = member.about.tensors();
  for (const auto& item : params.items) trained.insert(item.second.unsafeGetTensorImpl());
  std::vector<at::Tensor> shards;
  for (const auto& [key, part] : member.about.shards) {
    if (!trained.contains(key) && is_plain_dense(part.local)) shards.push_back(part.local);
  }
  return shards;
}

void place_shards(Value& saved, const StatePlan& plan, Load& load) {
  const auto& shards = load.current().details->shards;
  if (shards.empty() && load.current().member->about.shards.empty()) return;
  const std::unordered_set<const void*> fillable = memory_to_fill(plan, load.run);
  std::deque<Value> results;
  visit_tensors(saved, {}, [&](const Trail& trail, const Value& tensor) {
    Value& result = results.emplace_back(tensor);
    if (const auto* stays = tensor.get_if<at::Tensor>()) {
      if (const at::Tensor whole = whole_of(*stays, load.run); whole.defined()) result = whole;
      return;
    }
    const auto shard = shards.find(tensor.as<Stored>().get());
    if (shard == shards.end()) return;
    const auto& [local, is_its_own] = shard->second;
    const at::Tensor whole = whole_of(local, load.run);
    // A declaration is about this very tensor, and a dict's view of a weight must stay one.
    Target target{.device = local.device(),
                  .keep_identity =
                      is_its_own &&
                      (!whole.defined() || (plan.replaces_tensors && load.is_memory_held(local)))};
    Value source = tensor;
    const auto fit = [&] {
      source = in_live_dtype(tensor, local.scalar_type(), trail.path(), load);
    };
    if (is_its_own && !load.attempt(trail, fit)) return;
    if (target.keep_identity ||
        (is_its_own && is_plain_dense(local) && fillable.contains(local.const_data_ptr())))
      target.live = local;
    const at::Tensor placed = load.place(source, target, trail);
    if (!placed.defined()) return;
    result = !whole.defined()        ? placed
             : placed.is_same(local) ? whole
                                     : load.run.front_end.shard_like(whole, placed);
  });
  auto next = results.begin();
  replace_tensors(saved, [&](const Value&) { return *next++; });
}

}  // namespace optstate::detail
