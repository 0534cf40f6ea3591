// How a directory chooses the checkpoint to resume from.
#include <algorithm>

#include "formats/registry.hpp"
#include "pipeline/load/load.hpp"
#include "pipeline/rotation/fresh_start.hpp"
#include "pipeline/rotation/rotation.hpp"
#include "pipeline/tiers/tiers.hpp"
#include "pipeline/whole/checks.hpp"
#include "state/failure.hpp"

namespace optstate::detail {
namespace {

std::string steps_in(const Listing& listed, std::set<std::int64_t> steps) {
  for (const Generation& each : listed.set_aside) steps.insert(each.step);
  std::vector<std::string> names;
  names.reserve(steps.size());
  for (const std::int64_t step : steps) names.push_back(std::to_string(step));
  return names.empty() ? "none" : last_ones_joined(names);
}

Error lack_of_manifest(const Location& place) {
  return {"cannot load " + place.text(),
          {{.code = Code::damaged,
            .message = "it has no manifest: its save did not finish, or the manifest was lost"}}};
}

void require_healthy(const Account& account) {
  if (!account.is_healthy())
    fail(Code::bad_value, "its parameters or optimizer state are not finite");
}

// The number of a step that was taken from the local tier. No checkpoint has it.
constexpr std::int64_t kLocalNumber = 0;

}  // namespace

Listing Rotation::listing_to_resume() const {
  Listing listed;
  naming_action(resuming(), [&] {
    listed = agreed_listing("resume", [&] {
      if (options_.read_only) keeper_->open();
    });
    if (tiers_) tiers_->list();
  });
  return listed;
}

std::set<std::int64_t> Rotation::with_local_steps(const Listing& listed) const {
  std::set<std::int64_t> steps(listed.complete.begin(), listed.complete.end());
  if (!tiers_) return steps;
  for (const LocalStep& each : tiers_->steps()) steps.insert(each.step);
  return steps;
}

void Rotation::continue_from(const Generation& resumed, const Account& account,
                             const Listing& listed, const Run& run) {
  newest_ = resumed.step;
  if (tiers_) {
    tiers_->continue_from(resumed.step, resumed.number == kLocalNumber, account.score,
                          went_back_.has_value(),
                          listed.complete.empty() ? 0 : listed.complete.back());
    tiers_->pass_on_warnings(run);
  }
  if (!files().is_writer()) return;
  keeper_->continue_from(resumed, account);
  run.front_end.set_run_id(keeper_->run_id(run.front_end.run_id));
}

Resumed Rotation::resume_step(std::int64_t step, Run& run, const LoadOptions& options) {
  const Listing listed = listing_to_resume();
  Account account;
  std::optional<Error> failure;
  std::optional<LoadReport> report = load_local(step, run, options, false, account, failure);
  const std::optional<Generation> named =
      report ? Generation{step, kLocalNumber} : named_in(listed, step);
  if (!named && failure) throw Error(*failure);
  if (!named) {
    throw Error(resuming(), {{.code = Code::missing,
                              .message = c10::str("it has no step ", step, "; it has ",
                                                  steps_in(listed, with_local_steps(listed)))}});
  }
  if (!report) {
    on_first_rank("resume", [&] { account = keeper_->account_of(*named); });
    report = load_file(files().place_of(*named).path(), run, Selection::all_entries, options);
  }
  if (options.dry_run) return {step, *std::move(report)};
  went_back_ = named;
  continue_from(*named, account, listed, run);
  return {step, *std::move(report)};
}

std::optional<LoadReport> Rotation::load_local(std::int64_t step, Run& run,
                                               const LoadOptions& options, bool must_be_healthy,
                                               Account& account,
                                               std::optional<Error>& failure) const {
  if (!tiers_) return std::nullopt;
  const auto accept = [&](const Account& found) {
    account = found;
    try {
      naming_action(c10::str("cannot load step ", step, " from ", tiers_->text()), [&] {
        if (must_be_healthy) require_healthy(found);
      });
    } catch (const Error& error) {
      throw UnusableStep{error};
    }
  };
  for (auto each = tiers_->steps().rbegin(); each != tiers_->steps().rend(); ++each) {
    try {
      if (each->step == step) return tiers_->load(*each, run, options, accept);
    } catch (const UnusableStep& unusable) {
      failure = unusable.error;
    } catch (const Error& error) {
      run.restart();
      if (!is_damage(error)) throw;
      failure = error;
    }
  }
  return std::nullopt;
}

LoadReport Rotation::load_if_healthy(std::int64_t step, Run& run, const LoadOptions& options,
                                     Account& account) const {
  try {
    naming_action("cannot load " + path_of(step).string(), [&] {
      on_first_rank("resume", [&] {
        account = keeper_->account_of(files().current(step));
        require_healthy(account);
      });
    });
  } catch (const Error& error) {
    if (error.code() != Code::bad_value) throw;
    throw UnusableStep{error};
  }
  try {
    return load_file(path_of(step), run, Selection::all_entries, options);
  } catch (const Error& error) {
    // The bytes may have changed on their way.
    if (!is_damage(error) || files().directory().traits().is_cheap_to_ask) throw;
  }
  run.restart();
  return load_file(path_of(step), run, Selection::all_entries, options);
}

void Rotation::refuse_all(const Resumed& resumed) const {
  Problems problems;
  for (const auto& [step, error] : resumed.skipped) {
    problems.push_back({.code = is_damage(error) ? Code::damaged : error.code(),
                        .message = to_string(error.problems().front()),
                        .entry = path_of(step).filename()});
  }
  const auto has = [&](Code code) {
    return std::ranges::count(problems, code, &Problem::code) > 0;
  };
  if (has(Code::bad_value))
    throw Error(resuming() + ", where no checkpoint is healthy", std::move(problems),
                "name a step to load it all the same");
  if (!tiers_ || tiers_->steps().empty())
    throw Error(resuming() + ", where every checkpoint is damaged", std::move(problems));
  throw Error(resuming() + ", where no step can be loaded", std::move(problems),
              "resume on the nodes and ranks that saved it, or delete " + tiers_->text() +
                  " on each node to give up its local steps");
}

std::optional<Resumed> Rotation::resume_from(const Listing& listed, Run& run,
                                             const LoadOptions& options, Account& account,
                                             bool& is_local) const {
  Resumed resumed;
  const std::set<std::int64_t> steps = with_local_steps(listed);
  for (auto step = steps.rbegin(); step != steps.rend() && !resumed.step; ++step) {
    std::optional<Error> failure;
    std::optional<LoadReport> report = load_local(*step, run, options, true, account, failure);
    is_local = report.has_value();
    if (!is_local && !std::ranges::binary_search(listed.complete, *step)) {
      resumed.skipped.push_back({*step, failure.value()});
      continue;
    }
    try {
      resumed.report =
          is_local ? *std::move(report) : load_if_healthy(*step, run, options, account);
      resumed.step = *step;
      if (failure && !is_local)
        run.warn({}, c10::str("resumed step ", *step,
                              " from its durable copy: ", to_string(failure->problems().front())));
    } catch (const UnusableStep& unusable) {
      resumed.skipped.push_back({*step, unusable.error});
    } catch (const Error& error) {
      run.restart();
      if (options_.read_only &&
          (error.code() == Code::busy || ((is_damage(error) || error.code() == Code::io) &&
                                          listing_to_resume().complete != listed.complete)))
        return std::nullopt;
      if (!is_damage(error)) throw;
      resumed.skipped.push_back({*step, error});
    }
  }
  if (!resumed.step && !resumed.skipped.empty()) refuse_all(resumed);
  for (const Generation& each : listed.without_manifest) {
    if (each.step > resumed.step && !steps.contains(each.step))
      resumed.skipped.push_back({each.step, lack_of_manifest(files().place_of(each))});
  }
  std::ranges::sort(resumed.skipped, std::greater(), &Resumed::Skipped::step);
  return resumed;
}

Resumed Rotation::resume(Run run, LoadOptions options) {
  const std::shared_ptr<void> paused = pause_clock();
  wait();
  naming_action(resuming(), [&] {
    run.skip(options.skip);
    options.ranks = begin(run, options.ranks, options.storage);
  });
  const auto log = std::exchange(run.front_end.log, {});  // One line, however many are tried.
  const std::optional<std::int64_t> step = std::exchange(options.step, {});
  Resumed resumed = step ? resume_step(*step, run, options) : resume_newest(run, options);
  resumed.report.seconds = run.since_call.seconds();
  if (!log || options.dry_run) return resumed;
  const std::string place = escaped(files().directory().text());
  log(resumed
          ? c10::str("resumed step ", *resumed.step, " from ", place, ": ", cost_of(resumed.report))
          : "found no checkpoint in " + place + ", so the run starts afresh");
  return resumed;
}

Resumed Rotation::resume_newest(Run& run, const LoadOptions& options) {
  constexpr int kMostAttempts = 1000;
  for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
    const Listing listed = listing_to_resume();
    Account account;
    bool is_local = false;
    std::optional<Resumed> resumed = resume_from(listed, run, options, account, is_local);
    if (!resumed) continue;
    // Only the first rank has the record.
    const bool leaves_a_tier =
        !tiers_ && files().is_writer() && !keeper_->branches().current.empty();
    if (resumed->step && leaves_a_tier)
      run.warn({}, c10::str("resumed step ", *resumed->step,
                            ", but the last run saved with local; if its nodes have newer steps, "
                            "the next save gives them up"));
    if (!resumed->step) {
      naming_action(resuming(), [&] {
        on_first_rank("resume", [&] {
          if (leaves_a_tier)
            fail(Code::missing, "the last run saved with local, so its steps are on the nodes; ",
                 "pass that option, or delete the file ", kRecordName, " to start afresh");
          require_no_earlier_run(*keeper_, listed, run.front_end.language);
        });
        check_without_file(run, options);
      });
    }
    for (const auto& [step, error] : resumed->skipped) {
      passed_over_.insert(step);
      if (resumed->step)
        run.warn({}, c10::str("resumed step ", *resumed->step, ", and passed over step ", step,
                              ": ", to_string(error.problems().front())));
    }
    for (const auto& [each, later] : keeper_->record()) {
      if (each.step > resumed->step && later.is_saved && later.is_healthy() &&
          !is_listed(each, listed) && files().is_writer())
        run.warn({}, c10::str("step ", each.step, " was saved in ", files().directory().text(),
                              ", and is gone"));
    }
    if (tiers_) tiers_->warn_of_absence(resumed->step, run);
    if (options.dry_run && went_back_) return *std::move(resumed);
    newest_ = resumed->step;
    went_back_.reset();
    if (resumed->step && !options.dry_run)
      continue_from(
          is_local ? Generation{*resumed->step, kLocalNumber} : current_in(listed, *resumed->step),
          account, listed, run);
    return *std::move(resumed);
  }
  throw Error(resuming(),
              {{.code = Code::busy,
                .message = "its writer removes each checkpoint before it can be opened"}});
}

}  // namespace optstate::detail
