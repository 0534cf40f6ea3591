#include "pipeline/whole/implicit.hpp"

#include <ATen/ops/empty.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <unordered_set>

#include "pipeline/entries/module.hpp"
#include "pipeline/entries/shard_leaves.hpp"
#include "pipeline/whole/gradients.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

class GlobalGenerators final : public Participant {
 public:
  explicit GlobalGenerators(const FrontEnd& front_end) : front_end_(front_end) {}

  Description describe() override {
    // Stand-ins, so that ranks match them by name. Some generators start only when first used.
    const auto stand_ins = [this] {
      Map names = front_end_.get_generators();
      names.insert("numpy", {});
      NamedTensors tensors;
      for (const auto& item : names)
        tensors.items.emplace_back(key_text(item.first), at::empty({0}));
      return tensors;
    };
    return {.role = Role::generator, .tensors = stand_ins};
  }

  Entry capture(const SaveOptions& /*options*/) override { return front_end_.get_generators(); }

  void plan(Entry& saved, Load& load) override {
    const bool is_own = !load.origin.is_another_rank();
    for (const auto& [name, state] : std::get<Value>(saved).as<Map>()) {
      if (is_own && !state.is<None>()) given_.insert(name, state);
    }
    const bool is_added = std::ranges::any_of(load.run.members, [](const Member& member) {
      return member.about.role == Role::generator && !member.is_implicit;
    });
    if (!given_.contains("torch") && !is_added) {
      const char* const why = load.origin.has_other_mesh ? "; it was saved on another mesh"
                              : load.origin.has_same_ranks()
                                  ? "; seed them, or set global_generators to false"
                                  : "; a save with the option ranks holds each rank's";
      load.warn(c10::str("the file has no global random generators",
                         load.origin.has_same_ranks() ? "" : " for this rank",
                         ", so they go on from where they are", why));
    }
    if (!load.wants_data() || given_.empty()) return;
    load.has_entries_to_apply = true;
    before_ = front_end_.get_generators();
    load.read_now(LoadMode::direct,
                  [&](const TensorReplacer& read) { replace_tensors(given_, read); });
  }

  void apply(const Map& /*attributes*/) override { set(given_); }
  void undo() override { set(before_); }

 private:
  void set(const Map& states) const {
    if (!states.empty()) naming_action("", [&] { front_end_.set_generators(states); });
  }

  FrontEnd front_end_;
  Map given_;
  Map before_;
};

// Such as the fp32 masters of a bf16 model.
class LooseTensors final : public ModuleParticipant {
 public:
  explicit LooseTensors(const NamedTensors& tensors)
      : ModuleParticipant([tensors] { return tensors; }, [] { return NamedTensors(); }) {}

  void plan(Entry& saved, Load& load) override {
    if (!std::get<Value>(saved).as<Map>().empty()) return ModuleParticipant::plan(saved, load);
    const NamedTensors tensors = describe().tensors();
    load.warn(c10::str("the file lacks the values of ", counted(tensors.items.size(), "parameter"),
                       " that no module holds, such as ", tensors.items.front().first,
                       ", so they stay as they are"));
  }
};

bool trains(const Member& member) {
  return member.about.role == Role::optimizer || member.about.steps;
}

// The memory of the shards that are in another kind of entry's state, as a wrapped model's are.
std::unordered_set<const void*> memory_in_trees(const std::vector<Member>& members) {
  std::unordered_set<const void*> memory;
  for (const Member& member : members) {
    for (const at::Tensor& shard : shards_in_state_of(member))
      memory.insert(shard.const_data_ptr());
  }
  return memory;
}

NamedTensors loose_tensors_of(const Member& optimizer, const std::vector<Member>& members) {
  ska::flat_hash_set<const void*> held;
  bool has_module = false;
  for (const Member& member : members) {
    if (member.about.role != Role::module) continue;
    has_module = true;
    for (const NamedTensors& tensors : {member.about.parameters(), member.about.tensors()}) {
      if (held.empty()) held.reserve(tensors.items.size());
      for (const auto& item : tensors.items) held.insert(item.second.unsafeGetTensorImpl());
    }
  }
  NamedTensors loose = has_module ? optimizer.about.tensors() : NamedTensors();
  const std::unordered_set<const void*> in_trees = memory_in_trees(members);
  std::erase_if(loose.items, [&](const auto& item) {
    return held.count(item.second.unsafeGetTensorImpl()) > 0 || !is_plain_dense(item.second) ||
           in_trees.contains(item.second.const_data_ptr());
  });
  return loose;
}

// Where an optimizer trains copies, gradients gather on the module's own parameters.
Member with_untrained_params(Member module, const std::vector<Member>& members) {
  std::unordered_set<const void*> trained;
  for (const Member& member : members) {
    const NamedTensors params = trains(member) ? member.about.tensors() : NamedTensors();
    for (const auto& item : params.items) trained.insert(item.second.unsafeGetTensorImpl());
  }
  NamedTensors own = module.about.parameters();
  std::erase_if(own.items, [&](const auto& item) {
    return trained.contains(item.second.unsafeGetTensorImpl());
  });
  module.about.tensors = [own] { return own; };
  return module;
}

}  // namespace

std::vector<Member> implicit_members(const Run& run,
                                     std::vector<std::shared_ptr<Participant>>& owner) {
  std::vector<Member> added;
  const auto add = [&](const char* kind, const Member* of, std::shared_ptr<Participant> made) {
    added.push_back({.name = of != nullptr ? c10::str(kind, ".", of->name) : kind,
                     .participant = owner.emplace_back(std::move(made)).get(),
                     .adjust = of != nullptr ? of->adjust : nullptr,
                     .is_implicit = true});
    added.back().about = added.back().participant->describe();
  };
  bool trains_copies = false;
  bool wants_generators = run.has_global_generators;
  for (const Member& member : run.members) {
    // Skipping a generator that was added must not bring it back in this way.
    if (!member.loads && member.about.role == Role::generator) wants_generators = false;
    if (!member.loads || !trains(member)) continue;
    if (const NamedTensors loose = loose_tensors_of(member, run.members); !loose.items.empty()) {
      add(kLooseTensorsEntry, &member, std::make_shared<LooseTensors>(loose));
      trains_copies = true;
    }
    add(kGradientsEntry, &member, gradients_of(member, run.front_end));
  }
  for (const Member& member : run.members) {
    if (trains_copies && member.loads && member.about.role == Role::module)
      add(kGradientsEntry, &member,
          gradients_of(with_untrained_params(member, run.members), run.front_end));
  }
  if (wants_generators && !added.empty()) {
    add(kGeneratorsEntry, nullptr, std::make_shared<GlobalGenerators>(run.front_end));
    added.back().adjust = [](LoadOptions& options) { options.renames.clear(); };
  }
  return added;
}

}  // namespace optstate::detail
