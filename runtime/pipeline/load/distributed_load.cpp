#include "pipeline/load/distributed_load.hpp"

#include <algorithm>

#include "pipeline/load/staging.hpp"
#include "pipeline/whole/parts.hpp"
#include "schema/identity.hpp"
#include "sharding/claims.hpp"
#include "sharding/fingerprint.hpp"
#include "sharding/local_view.hpp"
#include "sharding/tree_view.hpp"
#include "state/failure.hpp"
#include "state/renaming.hpp"

namespace optstate::detail {
namespace {

NamedTensors shards_of(const Run& run) {
  NamedTensors shards;
  for (const Member& member : run.members) {
    std::ranges::move(member.about.tensors().items, std::back_inserter(shards.items));
    for (const auto& [key, part] : member.about.shards) shards.items.emplace_back("", part.local);
  }
  return shards;
}

// DCP keeps one value for each key, so a loader numbers its key by its rank, as in dp_rank_3.
bool has_a_key_for_each_rank(const Pairing& pairing, const Run& run) {
  const Member& member = *pairing.member;
  const Value* const saved = std::get_if<Value>(&pairing.saved);
  if (!pairing.options.per || member.about.role != Role::state || member.about.is_opaque ||
      saved == nullptr || !saved->is<Map>())
    return false;
  Value live;
  run.keeping_generators(member, [&] { live = std::get<Value>(member.participant->capture({})); });
  if (!live.is<Map>()) return false;
  const auto count_by_stem = [](const Map& map) {
    Dict<int> counts;
    for (const auto& entry : map) {
      const std::string key = key_text(entry.first);
      ++counts[key.substr(0, key.find_last_not_of("0123456789") + 1)];
    }
    return counts;
  };
  const Dict<int> in_file = count_by_stem(saved->as<Map>());
  return std::ranges::any_of(count_by_stem(live.as<Map>()), [&](const auto& own) {
    const int* const count = in_file.find(own.first);
    return own.second == 1 && count != nullptr && *count == pairing.options.per->size;
  });
}

// One entry on its way from the file's form to this rank's. Its members refer to each other.
struct EntryView {
  EntryView(Pairing& of, SavedEntry in_file, const Run& run, const Ranks* ranks, Place here,
            bool is_united)
      : pairing(of),
        saved(std::move(in_file)),
        loader{here.rank,
               here.size,
               of.options,
               renamer_for(*of.member, run, of.options),
               of.member->is_implicit,
               [this, &run]() -> const Value& { return state_now(run); }} {
    const Member& member = *of.member;
    if ((member.split() == Split::by_leaf || is_united) && saved.index().split == Split::by_leaf) {
      tree.emplace(
          saved, loader, ranks, [&run] { return shards_of(run); }, member.is_part || is_united);
    } else {
      if (!is_tree(member.split())) live = live_tensors(member.about.tensors(), ranks);
      flat.emplace(saved, live, member.about.schema, loader);
    }
  }
  EntryView(const EntryView&) = delete;
  EntryView& operator=(const EntryView&) = delete;

  const Value& state_now(const Run& run) {
    const Member& member = *pairing.member;
    const auto capture = [](const Member& part) { return part.participant->capture({}); };
    if (!now && member.about.is_opaque) now.emplace();
    if (!now)
      run.keeping_generators(member,
                             [&] { now = std::get<Value>(joined_capture(member, capture)); });
    return *now;
  }

  Pairing& pairing;
  SavedEntry saved;
  std::optional<Value> now;
  Loader loader;
  std::vector<LiveTensor> live;
  std::optional<TreeView> tree;
  std::optional<LocalView> flat;
};

}  // namespace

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

void DistributedLoad::note_unsharded(const Document& document, bool is_united) {
  is_united_ = is_united;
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

SavedEntry DistributedLoad::saved_entry(Pairing& pairing, const Run& run) {
  const Split split = pairing.member->split();
  auto* const state = std::get_if<StateTable>(&pairing.saved);
  if (source_) {
    pairing.saved_name = state ? state->kind : std::get<Value>(pairing.saved).as<std::string>();
    SavedEntry saved(*source_, pairing.saved_name);
    const IndexEntry& index = saved.index();
    const StateDict& outline = index.outline;
    if (split == Split::by_leaf && index.split != split && index.split != Split::by_tensor &&
        index.rest && !index.rest->is_per_rank() && !index.per) {
      // It was saved whole, and this rank may want only parts of it.
      const Entry& whole = saved.file_of(index.rest->parts->front());
      return {state ? state_of_container(std::get<StateTable>(whole)) : std::get<Value>(whole),
              split};
    }
    if (state != nullptr && is_tree(split))
      fail(Code::wrong_type, "is an optimizer in the file, but not here");
    if (!outline.kind.empty() && state && !pairing.member->answers_to(outline.kind))
      require_identity(outline, *pairing.member->about.schema);
    if (index.split != split && !(is_tree(index.split) && is_tree(split)))
      fail(state ? Code::wrong_optimizer : Code::wrong_type, "was saved as another kind of ",
           state ? "optimizer" : "entry");
    return saved;
  }
  if (is_united_ && has_a_key_for_each_rank(pairing, run))
    return {std::move(pairing.saved), Split::by_leaf};
  if (state != nullptr && is_tree(split)) return {state_of_container(std::move(*state)), split};
  if (state != nullptr && !pairing.member->answers_to(state->kind))
    require_identity(*state, *pairing.member->about.schema);
  if (state != nullptr && !state->has_names) {
    std::vector<std::string> live_names;
    for (const LiveTensor& tensor : live_tensors(pairing.member->about.tensors(), options_.ranks))
      live_names.push_back(tensor.global_names.front());
    name_by_options(*state, live_names, pairing.options);
  }
  return {std::move(pairing.saved), split};
}

std::string DistributedLoad::change_of_ranks(const Mesh& live) const {
  const int count = source_ ? saved_rank_count() : 1;
  const std::optional<Mesh> saved = source_ ? source_->index().mesh : std::nullopt;
  if (count == collective_.size() && (!saved || is_same_mesh(*saved, live, count))) return "";
  if (is_united_)
    return "DCP kept one value for each key, and it is loaded on " +
           mesh_text(live, collective_.size());
  return c10::str("it was saved on ", mesh_text(saved.value_or(Mesh()), count),
                  ", and is loaded on ", mesh_text(live, collective_.size()));
}

std::vector<LoadReport::Renamed> DistributedLoad::localize(std::vector<Pairing>& all,
                                                           std::vector<std::string>& unexpected,
                                                           const Run& run) {
  std::deque<EntryView> views;
  Claim claim{.checkpoint = identity_, .mesh = run.mesh()};
  Problems problems;
  for (Pairing& pairing : all) {
    if (!pairing.is_in_file) continue;
    collect_problems(pairing.label, problems, [&] {
      const EntryView& view =
          views.emplace_back(pairing, saved_entry(pairing, run), run, options_.ranks,
                             Place{collective_.rank(), collective_.size()}, is_united_);
      claim.entries.push_back({pairing.saved_name, std::ssize(view.saved.index().items),
                               view.tree ? view.tree->claims() : view.flat->claims()});
    });
  }
  if (!problems.empty()) throw Error("", std::move(problems));
  const bool allows_gaps =
      std::ranges::any_of(all, [](const Pairing& each) { return each.options.allow_unexpected; });
  const Claim::Reply reply = collective_.exchange(claim, [&](const auto& inbox) {
    return std::vector<Claim::Reply>(1, cover_of(inbox, allows_gaps));
  });
  const auto cover_named = [&](const std::string& name) {
    return std::ranges::find(reply.covers, name, &EntryCover::name);
  };
  std::erase_if(unexpected,
                [&](const auto& name) { return cover_named(name) != reply.covers.end(); });
  other_ranks_ = change_of_ranks(reply.mesh);

  std::vector<LoadReport::Renamed> renamed;
  for (EntryView& view : views) {
    Pairing& pairing = view.pairing;
    const EntryCover& cover = *cover_named(pairing.saved_name);
    for (std::size_t k = 0; k < cover.faulty.size(); ++k) {
      problems.push_back({.code = Code::wrong_shape,
                          .path = {view.saved.index().items.begin()[cover.faulty[k]].first},
                          .message = "the shards that would load it have " + cover.faults[k],
                          .entry = pairing.label});
    }
    view.loader.other_ranks = other_ranks_;
    collect_problems(pairing.label, problems, [&] {
      pairing.saved =
          view.tree ? view.tree->take(cover.unclaimed) : view.flat->take(cover.unclaimed);
    });
    pairing.details = std::move(view.loader.details);
    pairing.options.renames.clear();
    if (pairing.member->is_implicit || view.tree) continue;
    const std::string prefix = pairing.label.empty() ? "" : pairing.label + "/";
    for (const auto& [from, to] : view.flat->renamed())
      renamed.push_back({prefix + from, prefix + to});
  }
  if (!problems.empty()) throw Error("", std::move(problems));
  return renamed;
}

}  // namespace optstate::detail
