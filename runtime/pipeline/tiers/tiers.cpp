#include "pipeline/tiers/tiers.hpp"

#include <algorithm>

#include "formats/native/native.hpp"
#include "formats/sharded/sharded_files.hpp"
#include "optstate/detail/access.hpp"
#include "state/failure.hpp"
#include "storage/checksum.hpp"

namespace optstate::detail {
namespace {

// Each directory has a folder of its own inside `local`, so it never meets another's files.
std::shared_ptr<LocalFolder> open_folder(const Location& durable, const DirectoryOptions& options,
                                         const Connect& connect) {
  const OpenTier::Reply opened =
      Collective(options.ranks, {"CheckpointDirectory"}).exchange(OpenTier(), [&](const auto&) {
        const std::string name =
            options.storage != nullptr ? durable.text() : (durable / "").identity();
        const std::uint64_t hash = checksum_of(Checksum::xxh3, std::as_bytes(std::span(name)));
        return std::vector{OpenTier::Reply{"optstate-" + std::to_string(hash), random_suffix()}};
      });
  return std::make_shared<LocalFolder>(options.local / opened.folder, options.ranks, opened.word,
                                       options.replicas, connect);
}

bool is_multiple(std::int64_t step, std::int64_t of) { return of != 0 && step % of == 0; }

}  // namespace

Tiers::Tiers(std::shared_ptr<Keeper> keeper, const DirectoryOptions& options,
             const Connect& connect)
    : keeper_(std::move(keeper)),
      options_(options),
      folder_(open_folder(keeper_->files.directory(), options, connect)),
      copier_(*folder_, *keeper_, options.ranks) {
  if (rank_count() > 1 && folder_->replicas() < options.replicas.value_or(0))
    warnings_.push_back(c10::str(
        "the ranks have ", counted(folder_->nodes().count(), "local folder"), ", so a save gets ",
        counted(folder_->replicas(), "replica"), " and not ", *options.replicas));
  list(/*is_opening=*/true);
  if (!steps().empty()) standing_ = folder_->pin(steps().back());
}

void Tiers::list() { list(/*is_opening=*/false); }

void Tiers::list(bool is_opening) {
  Collective collective = call("list");
  collective.guard([&] {
    ListLocal own;
    if (folder_->nodes().is_leader()) own.committed = folder_->committed();
    listed_ = collective.exchange(own, [&](const Inbox<ListLocal>& inbox) {
      std::set<LocalStep> all;
      for (int rank = 0; rank < inbox.size(); ++rank) {
        for (LocalStep& step : inbox.from(rank).committed) all.insert(std::move(step));
      }
      if (is_opening && !all.empty() && !read_record(keeper_->files.directory()))
        fail(Code::damaged, "its ", kRecordName,
             " is damaged, and only that tells which local steps are this run's; put it back, or "
             "delete it to give them up");
      for (const LocalStep& step : all) keeper_->confirm_branch(step.branch);
      if (is_opening) was_used_ = !keeper_->branches().current.empty();
      if (is_opening) keeper_->renew_branches();
      ListLocal::Reply reply{.was_used = was_used_};
      const std::string current = keeper_->branches().current;
      std::ranges::copy_if(all, std::back_inserter(reply.steps),
                           [&](const LocalStep& step) { return step.branch == current; });
      reply.has_others = reply.steps.size() < all.size();
      return std::vector{reply};
    });
  });
}

void Tiers::warn_of_absence(std::optional<std::int64_t> resumed, const Run& run) {
  pass_on_warnings(run);
  if (!steps().empty() || !(listed_.has_others || listed_.was_used)) return;
  run.warn({}, c10::str("the local folder ", text(), " has ",
                        listed_.has_others ? "only steps of another run, or of an abandoned branch"
                                           : "no step on any node",
                        resumed ? c10::str(", so step ", *resumed, " came from its durable copy")
                                : ", so the run starts afresh"));
}

void Tiers::pass_on_warnings(const Run& run) {
  for (const std::string& warning : std::exchange(warnings_, {})) run.warn({}, warning);
  for (const std::string& warning : copier_.take_warnings()) run.warn({}, warning);
}

Labels Tiers::labels_of(const LocalStep& step) const {
  return read_labels(*folder_->place_of(step).open_part(step.index_name()));
}

void Tiers::begin_saving(const Run& run, std::set<std::int64_t> damaged) {
  next_ = call("save").exchange(BeginSaving(), [&](const auto&) {
    // Unless the run goes on from the tier's newest sound step, it leaves what the tier has behind.
    const bool stays = !std::exchange(was_used_, true) || (has_resumed_here_ && !went_back_);
    // The clock keeps it apart from the saves on nodes that are away.
    std::int64_t serial =
        std::max<std::int64_t>(last_serial_, std::chrono::system_clock::now().time_since_epoch() /
                                                 std::chrono::milliseconds(1));
    for (const LocalStep& step : steps()) serial = std::max(serial, step.serial);
    const std::string run_id = keeper_->run_id(run.front_end.run_id);
    if (!is_random_suffix(run_id)) fail(Code::bad_format, "its record has a run with no proper id");
    const Branches branches = keeper_->branches();
    return std::vector{LocalStep{0, serial, rank_count(), keeper_->tolerated(),
                                 stays ? branches.current : branches.next, run_id}};
  });
  is_confirmed_ = false;
  if (const std::string warning = keeper_->take_warning(); !warning.empty())
    warnings_.push_back(keeper_->files.directory().text() + " " + warning);
  copier_.set_damaged(std::move(damaged));
  if (has_resumed_here_ && owes_a_copy_)
    copier_.add(standing_, Copier::Need::usual, /*is_healthy=*/true);
}

SaveTarget Tiers::target_for(std::int64_t step, const Run& run, SaveOptions& options,
                             bool is_last) {
  LocalStep named = *next_;
  named.step = step;
  // Ranks count their calls alike, even if one of them fails before it gets here.
  named.serial += rank_count() > 1
                      ? static_cast<std::int64_t>(Access::connection(*options_.ranks)->calls)
                      : ++saves_;
  const Pin saved = folder_->pin(std::move(named));
  check_together(options_.ranks, [&] {
    folder_->require_present();
    do {
      folder_->sweep([&](const LocalStep& old) {
        return standing_ && old.branch == saved->branch && old < *standing_;
      });
    } while (standing_ && !folder_->has_room_for(*standing_) && copier_.drop_one());
  });
  run.front_end.set_run_id(saved->run);
  if (!options.score && step == scored_step_) options.score = score_;
  options.storage = folder_.get();

  const auto finish = [self = shared_from_this(), saved, is_last](Collective& collective) {
    self->finish_save(saved, is_last, collective);
  };
  const std::filesystem::path path = folder_->place_of(*saved).path();
  if (rank_count() == 0) {
    const auto finish_alone = [finish] {
      Collective alone(nullptr, {});
      finish(alone);
    };
    return {path / saved->index_name(), {.committed = finish_alone}};
  }
  const auto spread = [folder = folder_, saved](Collective& collective, const std::string& id) {
    if (folder->replicas() == 0) return;
    folder->fetch_replicas(*saved, id);
    collective.agree();
  };
  return {path, {.spread = spread, .finished = finish}};
}

void Tiers::finish_save(const Pin& step, bool is_last, Collective& collective) {
  if (folder_->nodes().count() > 1) {
    collective.agree();
    if (folder_->nodes().is_leader()) folder_->fetch(*step, kShardManifest, {0, 0});
  }
  const ReadLabels::Reply found = collective.exchange(ReadLabels(), [&](const auto&) {
    // Only going back is worth a wait for the store: what it left must never return.
    if (!is_confirmed_)
      went_back_ ? keeper_->confirm_branch(step->branch) : copier_.confirm_later(step->branch);
    is_confirmed_ = true;
    const Labels labels = labels_of(*step);
    score_ = labels.score;
    return std::vector{ReadLabels::Reply{labels.non_finite, labels.score.has_value()}};
  });
  if (step->serial < last_serial_) return;  // A signal handler's save has overtaken it.
  last_serial_ = step->serial;
  scored_step_ = step->step;
  const bool is_healthy = (found.non_finite & ~step->tolerated) == 0;
  if (is_healthy) standing_ = step;
  if (is_healthy) next_->tolerated = found.non_finite;

  using Need = Copier::Need;
  const bool is_kept = is_last || is_multiple(step->step, options_.keep_every) ||
                       (found.has_score && options_.keep_best > 0);
  const Need need =
      is_multiple(step->step, options_.durable_every) ? Need::usual : Need::at_the_end;
  copier_.add(step, is_kept ? Need::kept : need, is_healthy);
}

bool Tiers::remove(std::int64_t step) {
  list();
  const auto is_meant = [&](const LocalStep& each) { return each.step == step; };
  if (std::ranges::none_of(steps(), is_meant)) return false;
  Collective collective = call("remove");
  collective.guard([&] {
    for (const LocalStep& each : steps()) {
      if (is_meant(each) && folder_->nodes().is_leader()) folder_->remove_step(each);
    }
    collective.agree();
  });
  std::erase_if(listed_.steps, is_meant);
  copier_.forget(is_meant);
  if (standing_ && is_meant(*standing_)) {
    has_resumed_here_ = false;
    standing_ = steps().empty() ? nullptr : folder_->pin(steps().back());
  }
  return true;
}

}  // namespace optstate::detail
