#include "pipeline/rotation/rotation.hpp"

#include <unistd.h>

#include <algorithm>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "formats/registry.hpp"
#include "optstate/detail/access.hpp"
#include "pipeline/save/background_save.hpp"
#include "pipeline/save/health_scope.hpp"
#include "pipeline/save/save.hpp"
#include "pipeline/tiers/tiers.hpp"
#include "sharding/collective.hpp"

namespace optstate::detail {

Listing Rotation::agreed_listing(const char* verb, const std::function<void()>& first) const {
  Listing listed = Collective(options_.ranks, {verb, files().directory().path().filename()})
                       .exchange(ListSteps(), [&](const auto&) {
                         if (first) first();
                         return std::vector{files().list()};
                       });
  files().adopt(listed);
  if (!listed.complete.empty()) highest_ = std::max(highest_, listed.complete.back());
  for (const Generation& each : listed.without_manifest) highest_ = std::max(highest_, each.step);
  return listed;
}

void Rotation::on_first_rank(const char* verb, const std::function<void()>& action) const {
  Collective(options_.ranks, {verb, files().directory().path().filename()})
      .exchange(Agree(), [&](const auto&) {
        action();
        return std::vector<Nothing>(1);
      });
}

// A directory's calls are collective from its start, or never.
const Ranks* Rotation::begin(Run& run, const Ranks* ranks, Storage*& storage) const {
  const Ranks* const own = options_.ranks;
  if (tiers_) require_own_threads();
  check_together(own, [&] {
    if (ranks != nullptr &&
        (own == nullptr || Access::connection(*ranks) != Access::connection(*own)))
      fail(Code::usage, "give the ranks to the directory, not to this call");
    if (storage != nullptr && storage != options_.storage)
      fail(Code::usage, "give the storage to the directory, not to this call");
  });
  storage = options_.storage;
  run.front_end.default_ranks = {};
  return run.begin(ranks != nullptr ? ranks : own);
}

std::map<std::int64_t, double> Rotation::scores() const {
  const Accounts record =
      files().is_writer() ? keeper_->record()
                          : read_record(files().directory()).value_or(DirectoryRecord()).accounts;
  std::map<std::int64_t, double> found;
  const Listing listed = files().list();
  for (const std::int64_t step : listed.complete) {
    const auto known = record.find(current_in(listed, step));
    try {
      const bool is_known = known != record.end() && !known->second.is_pending;
      const Account account =
          is_known ? known->second : keeper_->account_of(current_in(listed, step));
      if (account.score) found[step] = *account.score;
    } catch (const Error&) {
      if (files().is_writer() || std::ranges::count(steps(), step) > 0) throw;
    }
  }
  return found;
}

void Rotation::require_savable(std::int64_t step) const {
  if (options_.read_only)
    fail(Code::usage, "the directory was opened read-only; open it without read_only to change it");
  if (step < 0) fail(Code::usage, "a step cannot be negative");
  if (step < newest_)
    fail(Code::usage, "it has the later step ", *newest_,
         ", which a resume would choose; resume from it or from an earlier step, or use another "
         "directory");
}

void Rotation::set_later_ones_aside() {
  if (!went_back_) return;
  agreed_listing("save", [&] { keeper_->go_back_to(*went_back_); });
  passed_over_.erase(passed_over_.lower_bound(went_back_->step + 1), passed_over_.end());
  went_back_.reset();
}

Generation Rotation::target_for(std::int64_t step, const Run& run, const SaveOptions& options) {
  set_later_ones_aside();
  if (step > std::exchange(highest_, std::max(highest_, step))) return files().current(step);
  Collective collective(options.ranks, {"save", files().directory().path().filename()});
  Generation target;
  collective.guard([&] {
    // One that a resume has passed over needs no protection.
    const NameStep own{passed_over_.contains(step) ? 0 : non_finite_in(run)};
    target = collective.exchange(own, [&](const Inbox<NameStep>& inbox) {
      NonFinite found = 0;
      for (int rank = 0; rank < inbox.size(); ++rank)
        found |= static_cast<NonFinite>(inbox.from(rank).non_finite);
      return std::vector{keeper_->target_for(
          step, options.ranks != nullptr ? StepForm::folder : StepForm::either, found)};
    });
  });
  return target;
}

SaveTarget Rotation::durable_target(std::int64_t step, Run& run, SaveOptions& options,
                                    Generation& target, const Ranks& alone) {
  run.front_end.set_run_id(keeper_->run_id(run.front_end.run_id));
  if (!options.score && step == newest_ && files().is_writer()) {
    const Accounts record = keeper_->record();
    if (const auto old = record.find(files().current(step)); old != record.end())
      options.score = old->second.score;
  }
  const bool may_exist = step <= highest_;
  target = target_for(step, run, options);
  // The step may be there as shards, since a run can resume on any number of ranks.
  if (options.ranks == nullptr && may_exist && files().place_of(target).is_directory())
    options.ranks = &alone;
  if (const std::string warning = keeper_->take_warning(); !warning.empty())
    run.warn({}, files().directory().text() + " " + warning);
  std::set<std::int64_t> damaged = passed_over_;
  damaged.erase(step);
  return {files().place_of(target).path(),
          {[keeper = keeper_, target] { keeper->begin_save(target); },
           [keeper = keeper_, target, damaged] { keeper->end_save(target, damaged); }}};
}

SaveTarget Rotation::local_target(std::int64_t step, Run& run, SaveOptions& options) {
  if (!tiers_->is_saving()) {
    set_later_ones_aside();
    tiers_->begin_saving(run, passed_over_);
  }
  SaveTarget target = tiers_->target_for(step, run, options, is_preempted());
  tiers_->pass_on_warnings(run);
  has_copy_failed_ = false;
  return target;
}

SaveReport Rotation::start_save(std::int64_t step, Run& run, SaveOptions options,
                                bool in_background) {
  options.compress = options.compress || options_.compress;
  const Ranks alone({}, 0, 1);
  Generation target{step};
  SaveTarget place;
  naming_action(c10::str("cannot save step ", step, " in ", files().directory().text()), [&] {
    options.ranks = begin(run, options.ranks, options.storage);
    check_together(options_.ranks, [&] {
      require_savable(step);
      if (format_for(path_of(step), options.format) != Format::native)
        fail(Code::usage,
             "a CheckpointDirectory holds only optstate's own format; leave format out, and "
             "convert a checkpoint afterwards");
    });
    place = tiers_ ? local_target(step, run, options)
                   : durable_target(step, run, options, target, alone);
  });
  if (!in_background) {
    const SaveReport report = save_file(place.path, run, options, place.hooks);
    const std::scoped_lock lock(mutex_);
    note_saved(target, report);
    return report;
  }
  auto started = std::make_shared<Pending>(
      Pending{save_file_async(place.path, run, options, place.hooks), target, ::getpid()});
  const std::scoped_lock lock(mutex_);
  pending_.swap(started);
  return {};
}

SaveTotals Rotation::totals() const {
  const std::scoped_lock lock(mutex_);
  return totals_;
}

void Rotation::note_saved(const Generation& saved, const SaveReport& report) {
  ++totals_.saves;
  totals_.bytes += report.bytes;
  totals_.seconds += report.seconds;
  totals_.seconds_blocked += report.seconds_blocked;
  newest_ = std::max(newest_.value_or(saved.step), saved.step);
  passed_over_.erase(saved.step);
  // Rank 0 has just listed the directory.
  if (!tiers_ && !files().is_writer() && saved != files().current(saved.step))
    quietly([&] { files().list(); });
}

void Rotation::remove(std::int64_t step) {
  wait();
  naming_action(c10::str("cannot remove step ", step, " from ", files().directory().text()), [&] {
    if (options_.read_only)
      fail(Code::usage,
           "the directory was opened read-only; open it without read_only to change it");
    if (tiers_) require_own_threads();
    const bool was_local = tiers_ && tiers_->remove(step);
    const Listing listed = agreed_listing("remove", [&] {
      if (!was_local || named_in(files().list(), step)) keeper_->remove(step);
    });
    passed_over_.erase(step);
    if (step != newest_) return;
    newest_.reset();
    for (const std::int64_t each : with_local_steps(listed)) {
      if (each <= step && !passed_over_.contains(each)) newest_ = each;
    }
  });
}

SaveReport Rotation::save(std::int64_t step, Run run, SaveOptions options, bool in_background) {
  const std::shared_ptr<void> paused = pause_clock();
  Problems problems = as_earlier_failure(finish_pending());
  if (problems.empty()) return start_save(step, run, std::move(options), in_background);
  // That failure must not cost this checkpoint, which may be the last before a preemption.
  const std::size_t earlier = problems.size();
  collect_problems("", problems, [&] {
    start_save(step, run, std::move(options), in_background);
    if (const std::exception_ptr failure = finish_pending()) std::rethrow_exception(failure);
  });
  const bool was_saved = problems.size() == earlier;
  throw Error(c10::str("step ", step, was_saved ? " was saved in " : " was not saved in ",
                       files().directory().text()),
              std::move(problems));
}

std::exception_ptr Rotation::finish_pending() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Pending> pending = pending_;
  lock.unlock();
  std::exception_ptr failure;
  SaveReport report;
  const bool is_own = pending != nullptr && pending->process == ::getpid();
  try {
    if (is_own) report = pending->handle.wait();
  } catch (const std::exception&) {
    if (!pending->handle.done()) throw;
    failure = std::current_exception();
  }
  lock.lock();
  if (pending_ != pending) return failure;  // Another thread has waited for it too.
  if (is_own && !failure) note_saved(pending->target, report);
  pending_.reset();
  return failure;
}

}  // namespace optstate::detail
