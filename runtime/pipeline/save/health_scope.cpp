#include "pipeline/save/health_scope.hpp"

#include <atomic>

#include "formats/native/payload_plan.hpp"
#include "pipeline/save/save.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

// Null for a tensor whose bytes a save does not take as they lie.
const void* data_of(const Value& value) {
  const auto* const tensor = value.get_if<at::Tensor>();
  const bool has_data = tensor != nullptr && tensor->defined() && is_plain_dense(*tensor);
  return has_data ? tensor->const_data_ptr() : nullptr;
}

ska::flat_hash_set<const void*> trained_among(const std::vector<Member>& members) {
  ska::flat_hash_set<const void*> trained;
  for (const Member& member : members) {
    const Description& about = member.about;
    const bool is_optimizer = about.role == Role::optimizer;
    const NamedTensors params = is_optimizer ? about.tensors() : about.parameters();
    if (trained.empty()) trained.reserve(params.items.size());
    for (const auto& [name, local] : params.items) {
      const auto shard = about.shards.find(local.unsafeGetTensorImpl());
      if ((shard != about.shards.end() ? shard->second.whole : local).requires_grad() ||
          is_optimizer)
        trained.insert(data_of(local));
    }
  }
  trained.erase(nullptr);
  return trained;
}

}  // namespace

HealthScope::HealthScope(const Document& document, const Run& run) {
  if (!run.is_checkpoint) return;
  const auto trained =
      run.has_modules() ? trained_among(run.members) : ska::flat_hash_set<const void*>();
  for (const Member& member : run.members) {
    if (member.about.role == Role::optimizer) optimizers_.push_back(member.name);
    // Shards in any other entry are weights, or follow them.
    if (member.about.role == Role::state && !member.about.shards.empty()) {
      visit_tensors(document.at(member.name), [&](const Trail&, const Value& tensor) {
        trees_[member.name].push_back(
            member.about.shards.contains(tensor.as<at::Tensor>().unsafeGetTensorImpl()));
      });
    }
    if (member.about.role != Role::module) continue;
    std::vector<bool>& is_trained = modules_[member.name];
    for (const auto& item : std::get<Value>(document.at(member.name)).as<Map>())
      is_trained.push_back(trained.count(data_of(item.second)) > 0);
  }
}

WatchedTensors HealthScope::tensors_in(const Document& document) const {
  WatchedTensors watched;
  std::size_t count = 0;
  for (const auto& module : modules_) count += module.second.size();
  for (const std::string& name : optimizers_) {
    // Most keep two tensors for each parameter.
    if (const auto* state = std::get_if<StateTable>(&document.at(name))) count += 2 * state->size();
  }
  watched.reserve(count);
  for (const auto& [name, is_trained] : modules_) {
    auto next = is_trained.begin();
    for (const auto& item : std::get<Value>(document.at(name)).as<Map>()) {
      if (*next++) watched.emplace(data_of(item.second), true);
    }
  }
  for (const auto& [name, is_shard] : trees_) {
    auto next = is_shard.begin();
    visit_tensors(document.at(name), [&](const Trail&, const Value& tensor) {
      if (*next++ && info_of(tensor)->numel() > 1) watched.emplace(data_of(tensor), true);
    });
  }
  for (const std::string& name : optimizers_) {
    visit_tensors(document.at(name), [&](const Trail&, const Value& tensor) {
      // One number may be a best loss, which starts at infinity.
      if (data_of(tensor) != nullptr && tensor.as<at::Tensor>().numel() > 1)
        watched.emplace(data_of(tensor), false);
    });
  }
  return watched;
}

NonFinite non_finite_in(Run run) {
  std::erase_if(run.members, [](const Member& member) {
    return member.about.role != Role::module && member.about.role != Role::optimizer &&
           member.about.shards.empty();
  });
  run.front_end.warn = [](const std::string&) {};
  const Document document = capture_all(run, {});
  const WatchedTensors watched = HealthScope(document, run).tensors_in(document);
  PayloadPlan plan;
  visit_tensors(document, [&](const Trail&, const Value& tensor) {
    if (watched.count(data_of(tensor)) > 0) plan.add(tensor);
  });
  plan.end_chunk();
  const HealthCheck check(plan.image(), watched);
  std::atomic<NonFinite> found = 0;
  render(plan.image(), Bound::by_cpu, {}, [&](std::size_t i, std::span<const std::byte> bytes) {
    found |= check.inspect(plan.image().chunks[i].offset, bytes);
  });
  return found;
}

}  // namespace optstate::detail
