#include "pipeline/load/distributed_load.hpp"

#include <algorithm>

#include "pipeline/load/staging.hpp"
#include "schema/identity.hpp"
#include "sharding/claims.hpp"
#include "sharding/fingerprint.hpp"
#include "sharding/local_view.hpp"
#include "state/failure.hpp"
#include "state/renaming.hpp"

namespace optstate::detail {

Document DistributedLoad::select_sharded(const Opened& opened) {
  const Index& index = source_.emplace(opened).index();
  identity_ = index.id;
  const std::string key = options_.key.value_or("");
  Document document;
  for (const auto& [name, entry] : index.entries) {
    if (!key.empty() && name != key) continue;
    // Each stand-in says which entry it stands for, wherever the pairing puts it.
    const Entry stand_in =
        is_optimizer(entry.split) ? Entry(table_of({.kind = name})) : Value(name);
    document.insert(key.empty() ? name : kRootEntry, stand_in);
  }
  if (document.empty() && !key.empty())
    fail(Code::missing, "it has no entry '", key,
         "'; in a sharded checkpoint a key is an entry's name");
  return document;
}

void DistributedLoad::note_unsharded(const Document& document) {
  if (collective_.size() > 1) identity_ = std::to_string(outline_fingerprint(document));
}

Tried DistributedLoad::merged(const Tried& own, const std::function<void(const Tried&)>& check) {
  return collective_.exchange(own, [&](const auto& inbox) {
    Tried all;
    for (int rank = 0; rank < inbox.size(); ++rank) {
      const Tried theirs = inbox.from(rank);
      all.has_failed = all.has_failed || theirs.has_failed;
      all.loads_any = all.loads_any || theirs.loads_any;
      for (const std::string& label : theirs.stale) {
        if (std::ranges::count(all.stale, label) == 0) all.stale.push_back(label);
      }
    }
    check(all);
    return std::vector{all};
  });
}

SavedEntry DistributedLoad::saved_entry(Pairing& pairing, const NamedTensors& tensors) {
  const Split split = pairing.member->split();
  auto* const state = std::get_if<StateTable>(&pairing.saved);
  if (source_) {
    pairing.saved_name = state ? state->kind : std::get<Value>(pairing.saved).as<std::string>();
    SavedEntry saved(*source_, pairing.saved_name);
    const StateDict& outline = saved.index().outline;
    if (!outline.kind.empty() && state && !pairing.member->answers_to(outline.kind))
      require_identity(outline, *pairing.member->about.schema);
    if (saved.index().split != split)
      fail(state ? Code::wrong_optimizer : Code::wrong_type, "was saved as another kind of ",
           state ? "optimizer" : "entry");
    return saved;
  }
  if (state != nullptr && !pairing.member->answers_to(state->kind))
    require_identity(*state, *pairing.member->about.schema);
  if (state != nullptr && !state->has_names) {
    std::vector<std::string> live_names;
    for (const LiveTensor& tensor : live_tensors(tensors, options_.ranks))
      live_names.push_back(tensor.global_names.front());
    name_by_options(*state, live_names, pairing.options);
  }
  return {std::move(pairing.saved), split};
}

std::vector<LoadReport::Renamed> DistributedLoad::localize(std::vector<Pairing>& all,
                                                           std::vector<std::string>& unexpected,
                                                           const Run& run) {
  std::vector<std::reference_wrapper<Pairing>> pairings;
  for (Pairing& pairing : all) {
    if (pairing.is_in_file) pairings.emplace_back(pairing);
  }
  std::deque<Loader> loaders;
  std::deque<SavedEntry> saved;
  std::deque<std::vector<LiveTensor>> live;
  std::deque<LocalView> views;
  Claim claim{identity_};
  Problems problems;
  for (Pairing& pairing : pairings) {
    collect_problems(pairing.label, problems, [&] {
      const NamedTensors tensors = pairing.member->about.tensors();
      views.emplace_back(
          saved.emplace_back(saved_entry(pairing, tensors)),
          live.emplace_back(live_tensors(tensors, options_.ranks)), pairing.member->about.schema,
          loaders.emplace_back(Loader{collective_.rank(), collective_.size(), pairing.options,
                                      renamer_for(*pairing.member, run, pairing.options),
                                      pairing.member->is_implicit}));
      claim.entries.push_back(
          {pairing.saved_name, std::ssize(saved.back().index().items), views.back().claims()});
    });
  }
  if (!problems.empty()) throw Error("", std::move(problems));
  const bool allows_gaps =
      std::ranges::any_of(all, [](const Pairing& each) { return each.options.allow_unexpected; });
  const Claim::Reply covers = collective_.exchange(claim, [&](const auto& inbox) {
    return std::vector<Claim::Reply>(1, cover_of(inbox, allows_gaps));
  });
  const auto cover_named = [&](const std::string& name) {
    return std::ranges::find(covers, name, &EntryCover::name);
  };
  std::erase_if(unexpected, [&](const auto& name) { return cover_named(name) != covers.end(); });

  std::vector<LoadReport::Renamed> renamed;
  for (std::size_t i = 0; i < pairings.size(); ++i) {
    Pairing& pairing = pairings[i];
    const EntryCover& cover = *cover_named(pairing.saved_name);
    for (std::size_t k = 0; k < cover.faulty.size(); ++k) {
      problems.push_back({.code = Code::wrong_shape,
                          .path = {saved[i].index().items.begin()[cover.faulty[k]].first},
                          .message = "the shards that would load it have " + cover.faults[k],
                          .entry = pairing.label});
    }
    collect_problems(pairing.label, problems,
                     [&] { pairing.saved = views[i].take(cover.unclaimed); });
    pairing.options.renames.clear();
    if (pairing.member->is_implicit) continue;
    const std::string prefix = pairing.label.empty() ? "" : pairing.label + "/";
    for (const auto& [from, to] : views[i].renamed())
      renamed.push_back({prefix + from, prefix + to});
  }
  if (!problems.empty()) throw Error("", std::move(problems));
  return renamed;
}

}  // namespace optstate::detail
