#include "pipeline/save/export_run.hpp"

#include <ATen/core/grad_mode.h>

#include <unordered_set>

#include "pipeline/whole/parts.hpp"
#include "pipeline/whole/processes.hpp"
#include "sharding/export.hpp"
#include "state/interruption.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

std::vector<HeldWeight> weights_of(const Member& module, const Ranks* ranks) {
  if (ChangingState::is_under_way())
    fail(Code::busy,
         "it was called from inside a load, which has changed only part of the state; export once "
         "the load has returned");
  const Entry captured = joined_capture(
      module, [&](const Member& part) { return part.participant->capture({.ranks = ranks}); });
  const Map& values = std::get<Value>(captured).as<Map>();
  std::unordered_set<std::string> parameters;
  for (const NamedTensors named = module.about.parameters(); const auto& item : named.items)
    parameters.insert(item.first);
  std::vector<HeldWeight> held;
  std::unordered_set<std::string> seen;  // Two parts may have the same value under one name.
  for (LiveTensor& live : live_tensors(module.about.tensors(), ranks)) {
    const std::string name = live.names.front();
    if (values.contains(name) && !live.is_absent && seen.insert(name).second)
      held.push_back({values.at(name), std::move(live), !parameters.contains(name)});
  }
  return held;
}

}  // namespace

void export_run(const std::filesystem::path& folder, Run run, ExportSettings settings) {
  const at::NoGradGuard no_grad;
  ProgressWatch watch(settings.progress);
  settings.progress = watch.progress();
  Problems drifted;
  interruptibly(watch.check(), [&] {
    naming_action("cannot export " + folder.string(), [&] {
      const Ranks* const ranks = run.begin(settings.ranks);
      Collective collective(ranks, {"export", folder.filename()});
      collective.guard([&] {
        if (folder.empty()) fail(Code::io, "the path names no folder");
        const Location target = Location(folder, settings.storage).absolute();
        if (ranks == nullptr) require_sole_writer(target, run);
        drifted =
            export_weights(target, weights_of(run.members.front(), ranks), settings, collective);
      });
    });
  });
  std::vector<std::string> names;
  for (const Problem& problem : drifted) names.push_back(to_string(problem.path));
  if (!names.empty())
    run.warn({}, folder.string() + " has only the first rank's copy of " + last_ones_joined(names));
}

}  // namespace optstate::detail
