#include "pipeline/rehearsal.hpp"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "pipeline/load/load.hpp"
#include "pipeline/save/save.hpp"
#include "pipeline/whole/checks.hpp"
#include "pipeline/whole/parts.hpp"
#include "sharding/collective.hpp"
#include "sharding/fingerprint.hpp"
#include "state/walk.hpp"
#include "storage/posix/file.hpp"
#include "storage/staging_folder.hpp"

namespace optstate::detail {
namespace {

constexpr std::string_view kParameterItself = " (the parameter itself)";

struct Leaves {
  void add(const std::string& name, const Value& value) {
    const Map* const map = value.get_if<Map>();
    if (map == nullptr) {
      names.push_back(name);
      values.emplace_back(value);
      return;
    }
    for (const auto& [key, item] : *map)
      add(name + (name.ends_with('/') ? "" : ".") + to_string(key), item);
  }

  std::vector<std::string> names;
  std::vector<Entry> values;
};

// Of each value and tensor in the entries, and of the parameters that their optimizers hold.
Digests digests_of(Run run, const Ranks* ranks) {
  run.begin(ranks);
  Leaves leaves;
  for (const Member& member : run.members) {
    if (member.is_implicit && member.about.role != Role::module)
      continue;  // Only their effects count.
    Entry entry;
    run.keeping_generators(member, [&] {
      entry =
          joined_capture(member, [](const Member& part) { return part.participant->capture({}); });
    });
    const std::string prefix = member.name + "/";
    const auto* const state = std::get_if<StateTable>(&entry);
    if (state == nullptr) {
      leaves.add(std::get<Value>(entry).is<Map>() ? prefix : member.name, std::get<Value>(entry));
      continue;
    }
    for (std::size_t i = 0; i < state->groups.size(); ++i)
      leaves.add(c10::str(prefix, "param_groups[", i, "]"), state->groups[i].options);
    leaves.add(prefix + "global", state->global);
    for (std::size_t row = 0; row < state->size(); ++row)
      leaves.add(prefix + state->name(row), state->state(row));
    const NamedTensors params = member.about.tensors();
    for (const auto& [name, param] : params.items) {
      // A Python subclass that is made of parts has no elements. Its module's entry has the parts.
      if (!param.key_set().has(c10::DispatchKey::Python))
        leaves.add(c10::str(prefix, name, kParameterItself), param);
    }
  }
  const std::vector<std::int64_t> hashes = fingerprints(std::move(leaves.values), 0);
  Digests digests;
  for (std::size_t i = 0; i < hashes.size(); ++i) digests[leaves.names[i]] ^= hashes[i];
  return digests;
}

Digests state_of(Rehearsed& trainer, const Ranks* ranks) {
  Digests digests;
  trainer.with_run([&](const Run& run) { digests = digests_of(run, ranks); });
  return digests;
}

// What any rank found, so that all take the same turns.
std::vector<std::string> of_all_ranks(Rehearsed& trainer, const Ranks* ranks,
                                      std::vector<std::string> found) {
  // A front end lets other threads run, and signals in, only within this call.
  if (ranks != nullptr)
    trainer.with_run([&](const Run&) { found = gathered(ranks, "rehearse", found); });
  return found;
}

// By words that name each as a cause.
Digests possible_causes(Rehearsed& trainer, const Rehearsed::Surroundings& around,
                        const Ranks* ranks) {
  Digests causes;
  for (const auto& [name, digest] : around.generators)
    causes.insert(name + ", which was not added", digest);
  for (const Digests* members : {&around.with_state, &around.others}) {
    for (const auto& [name, digest] : *members)
      causes.insert("the run's " + name + ", which was not added", digest);
  }
  trainer.with_run([&](Run run) {
    run.begin(ranks);
    for (const Member& member : run.members) {
      for (const Member& part : member.each()) {
        for (const auto& [name, record] : part.participant->attributes())
          causes[c10::str(member.name, ".", key_text(name),
                          ", an attribute outside state_dict()")] +=
              fingerprints({record}, 1).front() / std::ssize(member.each());
      }
    }
  });
  return causes;
}

void require_resumable(Run run, const Ranks* ranks) {
  const LoadOptions options{.ranks = run.begin(ranks)};
  Problems problems;
  collect_problems("", problems, [&] { check_without_file(run, options); });
  for (Problem& problem : problems) problem.code = Code::diverged;
  if (!problems.empty()) throw Error("the checkpoint is incomplete", std::move(problems));
}

std::vector<std::string> differences(const Digests& a, const Digests& b) {
  std::vector<std::string> names;
  for (const auto& [name, digest] : a) {
    if (!b.contains(name) || b.at(name) != digest) names.push_back(name);
  }
  for (const auto& entry : b) {
    if (!a.contains(entry.first)) names.push_back(entry.first);
  }
  return names;
}

struct Divergence {
  std::size_t steps;
  std::string name;
};

// Steps the run along `expected`, whose first item is its state now.
std::optional<Divergence> follow(Rehearsed& run, std::span<const Digests> expected,
                                 const Ranks* ranks) {
  for (std::size_t steps = 0; steps < expected.size(); ++steps) {
    if (steps > 0) run.step();
    const std::vector<std::string> names =
        of_all_ranks(run, ranks, differences(expected[steps], state_of(run, ranks)));
    if (names.empty()) continue;
    // An option that differs is a cause, and the tensors are its effects.
    const auto option = std::ranges::find_if(names, [](const std::string& name) {
      return name.find("/param_groups[") != std::string::npos;
    });
    return Divergence{steps, option == names.end() ? names.front() : *option};
  }
  return std::nullopt;
}

std::string likely_cause(const Divergence& found, std::vector<std::string> not_restored) {
  if (found.steps == 0 && found.name.ends_with(kParameterItself))
    return "a model that was not added";
  if (found.steps == 0) return "loading code that does not restore all that it saves";
  constexpr std::size_t kMostCauses = 6;
  not_restored.resize(std::min(not_restored.size(), kMostCauses));
  if (found.name.find("/param_groups[") != std::string::npos)
    not_restored.insert(not_restored.begin(), "a scheduler that was not added");
  if (not_restored.empty())
    return "a generator, scheduler or counter that was not added, or state outside state_dict()";
  return c10::Join("; or ", not_restored);
}

}  // namespace

void rehearse_with(const std::function<std::unique_ptr<Rehearsed>(bool)>& build, int steps,
                   const Ranks* ranks) {
  if (steps < 1)
    throw Error("cannot rehearse", {{.code = Code::usage, .message = "steps must be at least 1"}});
  const std::unique_ptr<Rehearsed> first = build(false);
  for (int i = 0; i < steps; ++i) first->step();
  std::optional<Ranks> of_shards;
  first->with_run([&](Run run) {
    if (ranks != nullptr) return;
    if (const Ranks* found = run.begin(nullptr)) ranks = &of_shards.emplace(*found);
  });
  const std::filesystem::path own =
      std::filesystem::temp_directory_path() / ("rehearsal-" + random_suffix() + ".optstate");
  const std::filesystem::path path = of_all_ranks(*first, ranks, {own.string()}).front();
  const auto remove_files =
      c10::make_scope_exit([&] { quietly([&] { remove_tree(Location(own, nullptr)); }); });
  first->with_run([&](Run run) {
    run.front_end.log = {};
    save_file(path, run, {.ranks = ranks});
  });
  const Rehearsed::Surroundings at_save = first->surroundings();
  const Digests causes = possible_causes(*first, at_save, ranks);
  std::vector<Digests> expected = {state_of(*first, ranks)};
  for (int i = 0; i < steps; ++i) {
    first->step();
    expected.push_back(state_of(*first, ranks));
  }

  std::vector<std::string> lost;
  for (const bool is_fresh : {true, false}) {
    const std::unique_ptr<Rehearsed> fresh = is_fresh ? build(false) : nullptr;
    Rehearsed& run = is_fresh ? *fresh : *first;
    run.with_run([&](Run entries) {
      // Whether what a load warns of matters is about to be seen.
      entries.front_end.warn = [](const std::string&) {};
      entries.front_end.log = {};
      const LoadOptions options{.ranks = entries.begin(ranks)};
      // A step shows better what a missing scheduler does.
      for (Member& member : entries.members) {
        member.about.is_driven = false;
        for (Member& part : member.parts) part.about.is_driven = false;
      }
      load_file(path, entries, Selection::all_entries, options);
    });
    const Rehearsed::Surroundings now = run.surroundings();
    if (is_fresh) lost = of_all_ranks(run, ranks, differences(at_save.with_state, now.with_state));
    std::vector<std::string> not_restored =
        of_all_ranks(run, ranks, differences(causes, possible_causes(run, now, ranks)));
    const std::optional<Divergence> found = follow(run, expected, ranks);
    if (!found) continue;

    const std::unique_ptr<Rehearsed> control = build(true);
    for (int i = 0; i < steps; ++i) control->step();
    if (const std::optional<Divergence> unbroken = follow(*control, expected, ranks)) {
      throw Error("the trainer is not deterministic",
                  {{.code = Code::diverged,
                    .message = c10::str(unbroken->name,
                                        " differs between two runs that never loaded, after ",
                                        counted(steps + unbroken->steps, "step"))}},
                  "seed every generator in build(), and use deterministic algorithms");
    }
    const std::string when = found->steps == 0 ? "right" : counted(found->steps, "step");
    throw Error("the checkpoint is incomplete",
                {{.code = Code::diverged,
                  .message = c10::str(
                      found->name, " differs ", when, " after ",
                      is_fresh ? "resuming in a fresh build" : "rolling the live run back")}},
                "the likely cause is " + likely_cause(*found, std::move(not_restored)));
  }
  // A scheduler may first act long after these steps, and an average of the weights never does.
  if (lost.empty()) return first->with_run([&](const Run& run) { require_resumable(run, ranks); });
  throw Error("the checkpoint is incomplete",
              {{.code = Code::diverged,
                .message = c10::str("a resume does not restore the run's ", c10::Join(", ", lost),
                                    "; add it to the checkpoint")}});
}

}  // namespace optstate::detail
