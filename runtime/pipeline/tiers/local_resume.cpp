// Loading a step of the local tier, from whichever nodes still have its files.
#include <algorithm>

#include "formats/registry.hpp"
#include "formats/sharded/sharded_files.hpp"
#include "pipeline/load/load.hpp"
#include "pipeline/tiers/durable_copy.hpp"
#include "pipeline/tiers/tiers.hpp"
#include "state/failure.hpp"

namespace optstate::detail {
namespace {

std::vector<FindFiles::Reply> where_files_are(const LocalStep& step, const NodeMap& nodes,
                                              const Inbox<FindFiles>& inbox) {
  constexpr std::size_t kMostAsked = 8;
  std::vector<FindFiles::Reply> replies(inbox.size());
  Numbers with_index;
  std::string id;
  for (int leader = 0; leader < inbox.size(); ++leader) {
    for (const std::string& name : inbox.from(leader).names) {
      if (name == step.index_name() && with_index.size() < kMostAsked) with_index.push_back(leader);
      const int origin = origin_of(name);
      if (origin < 0 || origin >= inbox.size() || !name.ends_with(".optstate")) continue;
      replies[origin].with_own_file.push_back(nodes.tender(leader, origin));
      id = name.substr(name.find('.') + 1, 16);
    }
  }
  std::vector<int> lost;
  for (int rank = 0; rank < inbox.size(); ++rank) {
    if (replies[rank].with_own_file.empty()) lost.push_back(rank);
    replies[rank].id = id;
    replies[rank].with_index = with_index;
  }
  if (!lost.empty()) fail(Code::damaged, "no node has a sound file of ", ranks_text(lost));
  if (with_index.empty()) fail(Code::damaged, "no node has a sound manifest");
  return replies;
}

}  // namespace

// Afterwards each node has the index, and the files of its own ranks.
Tiers::Loaded Tiers::gather(const LocalStep& step, bool checks_first) {
  const NodeMap& nodes = folder_->nodes();
  Loaded loaded{.step = folder_->pin(step)};
  Collective collective = call("resume");
  collective.guard([&] {
    if (checks_first) {
      for (const std::string& name : folder_->files_of(step)) {
        if (name.ends_with(".optstate") && nodes.tends(origin_of(name))) folder_->check(step, name);
      }
      collective.agree();
    }
    FindFiles own;
    if (nodes.is_leader()) own.names = folder_->files_of(step);
    const FindFiles::Reply found = collective.exchange(
        own, [&](const auto& inbox) { return where_files_are(step, nodes, inbox); });
    loaded.id = found.id;
    if (nodes.is_leader()) folder_->fetch(step, step.index_name(), found.with_index);
    if (step.rank_count > 0)
      folder_->fetch(step, rank_file_name(nodes.rank(), found.id), found.with_own_file);
    loaded.labels = collective.exchange(ReadLabels(), [&](const auto&) {
      const Labels labels = labels_of(step);
      loaded.score = labels.score;
      return std::vector{ReadLabels::Reply{labels.non_finite, labels.score.has_value(),
                                           is_durable(step, *folder_, *keeper_)}};
    });
  });
  return loaded;
}

LoadReport Tiers::load(const LocalStep& step, Run& run, LoadOptions options,
                       const std::function<void(const Account&)>& accept) {
  const std::string action = "cannot load " + folder_->place_of(step).text();
  if (step.rank_count != rank_count()) {
    const auto text_of = [](std::int64_t count) {
      return count == 0 ? "without ranks" : "by " + counted(count, "rank");
    };
    throw UnusableStep{
        Error(action, {{.code = Code::unsupported,
                        .message = c10::str("its local files were saved ", text_of(step.rank_count),
                                            ", and cannot be loaded ", text_of(rank_count()))}})};
  }
  options.storage = folder_.get();
  options.verify_payload = true;
  // A later save writes over the file.
  if (options.mode == LoadMode::map) options.mode = LoadMode::direct;
  const Location place = folder_->place_of(step);
  // The load verifies what it reads, so files are checked one by one only after it has failed.
  for (bool checks_first = false;; checks_first = true) {
    try {
      naming_action(action, [&] { loaded_ = gather(step, checks_first); });
      accept({.run = step.run,
              .score = loaded_.score,
              .non_finite = static_cast<NonFinite>(loaded_.labels.non_finite),
              .tolerated = static_cast<NonFinite>(step.tolerated)});
      return load_file((step.rank_count > 0 ? place : place / step.index_name()).path(), run,
                       Selection::all_entries, options);
    } catch (const Error& error) {
      loaded_ = {};
      if (checks_first || !is_damage(error)) throw;
    }
    run.restart();
  }
}

void Tiers::continue_from(std::int64_t step, bool is_local, std::optional<double> score,
                          bool went_back, std::int64_t newest_durable) {
  const Loaded loaded = std::exchange(loaded_, {});
  next_.reset();
  has_resumed_here_ = is_local;
  went_back_ = went_back;
  // It stands in for a step whose copy a crash cut short. Or its branch is about to be left.
  const std::int64_t every = options_.durable_every;
  owes_a_copy_ = !loaded.labels.is_durable &&
                 (went_back || (every != 0 && step - (step % every) > newest_durable));
  standing_ = is_local ? loaded.step : nullptr;
  scored_step_ = step;
  score_ = score;
  copier_.forget([](const LocalStep&) { return true; });
  if (!is_local) return;
  if (!loaded.labels.is_durable && !went_back)
    copier_.add(standing_, Copier::Need::at_the_end, /*is_healthy=*/true);
  if (folder_->replicas() == 0) return;
  // Another node may be lost before the next save.
  Problems problems;
  collect_problems("", problems, [&] {
    Collective collective = call("resume");
    collective.guard([&] {
      folder_->fetch_replicas(*standing_, loaded.id);
      collective.agree();
    });
  });
  if (!problems.empty())
    warnings_.push_back(c10::str("step ", step, " lacks a replica: ", to_string(problems.front())));
}

}  // namespace optstate::detail
