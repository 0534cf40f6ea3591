// How a directory chooses the checkpoint to resume from.
#include <algorithm>

#include "formats/registry.hpp"
#include "pipeline/load/load.hpp"
#include "pipeline/rotation/fresh_start.hpp"
#include "pipeline/rotation/rotation.hpp"
#include "pipeline/whole/checks.hpp"
#include "state/failure.hpp"

namespace optstate::detail {
namespace {

std::string steps_in(const Listing& listed) {
  std::set<std::int64_t> steps(listed.complete.begin(), listed.complete.end());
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

// Not a failure of the load, which may have the same code.
struct Unhealthy {
  Error error;
};

}  // namespace

Listing Rotation::listing_to_resume() const {
  Listing listed;
  naming_action(resuming(), [&] {
    listed = agreed_listing("resume", [&] {
      if (options_.read_only) keeper_->open();
    });
  });
  return listed;
}

void Rotation::continue_from(const Generation& resumed, const Account& account, const Run& run) {
  newest_ = resumed.step;
  if (!files().is_writer()) return;
  keeper_->continue_from(resumed, account);
  run.front_end.set_run_id(keeper_->run_id(run.front_end.run_id));
}

Resumed Rotation::resume_step(std::int64_t step, Run& run, const LoadOptions& options) {
  const Listing listed = listing_to_resume();
  const std::optional<Generation> named = named_in(listed, step);
  if (!named) {
    throw Error(resuming(),
                {{.code = Code::missing,
                  .message = c10::str("it has no step ", step, "; it has ", steps_in(listed))}});
  }
  Account account;
  on_first_rank("resume", [&] { account = keeper_->account_of(*named); });
  Resumed resumed{step,
                  load_file(files().place_of(*named).path(), run, Selection::all_entries, options)};
  if (options.dry_run) return resumed;
  continue_from(*named, account, run);
  went_back_ = named;
  return resumed;
}

LoadReport Rotation::load_if_healthy(std::int64_t step, Run& run, const LoadOptions& options,
                                     Account& account) const {
  try {
    naming_action("cannot load " + path_of(step).string(), [&] {
      on_first_rank("resume", [&] {
        account = keeper_->account_of(files().current(step));
        if (!account.is_healthy())
          fail(Code::bad_value, "its parameters or optimizer state are not finite");
      });
    });
  } catch (const Error& error) {
    if (error.code() != Code::bad_value) throw;
    throw Unhealthy{error};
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

std::optional<Resumed> Rotation::resume_from(const Listing& listed, Run& run,
                                             const LoadOptions& options, Account& account) const {
  Resumed resumed;
  for (auto step = listed.complete.rbegin(); step != listed.complete.rend() && !resumed.step;
       ++step) {
    try {
      resumed.report = load_if_healthy(*step, run, options, account);
      resumed.step = *step;
    } catch (const Unhealthy& unhealthy) {
      resumed.skipped.push_back({*step, unhealthy.error});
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
  Problems problems;
  for (const auto& [step, error] : resumed.skipped) {
    problems.push_back({.code = is_damage(error) ? Code::damaged : error.code(),
                        .message = to_string(error.problems().front()),
                        .entry = path_of(step).filename()});
  }
  if (!resumed.step && !problems.empty()) {
    const bool are_damaged = std::ranges::count(problems, Code::bad_value, &Problem::code) == 0;
    throw Error(resuming() + (are_damaged ? ", where every checkpoint is damaged"
                                          : ", where no checkpoint is healthy"),
                std::move(problems), are_damaged ? "" : "name a step to load it all the same");
  }
  for (const Generation& each : listed.without_manifest) {
    if (each.step > resumed.step)
      resumed.skipped.push_back({each.step, lack_of_manifest(files().place_of(each))});
  }
  std::ranges::sort(resumed.skipped, std::greater(), &Resumed::Skipped::step);
  return resumed;
}

Resumed Rotation::resume(Run run, LoadOptions options) {
  wait();
  naming_action(resuming(), [&] {
    run.skip(options.skip);
    options.ranks = begin(run, options.ranks, options.storage);
  });
  if (const auto step = std::exchange(options.step, {})) return resume_step(*step, run, options);
  constexpr int kMostAttempts = 1000;
  for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
    const Listing listed = listing_to_resume();
    Account account;
    std::optional<Resumed> resumed = resume_from(listed, run, options, account);
    if (!resumed) continue;
    if (!resumed->step) {
      naming_action(resuming(), [&] {
        on_first_rank("resume",
                      [&] { require_no_earlier_run(*keeper_, listed, run.front_end.language); });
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
    if (options.dry_run && went_back_) return *std::move(resumed);
    newest_ = resumed->step;
    went_back_.reset();
    if (resumed->step && !options.dry_run)
      continue_from(current_in(listed, *resumed->step), account, run);
    return *std::move(resumed);
  }
  throw Error(resuming(),
              {{.code = Code::busy,
                .message = "its writer removes each checkpoint before it can be opened"}});
}

}  // namespace optstate::detail
