#include "pipeline/rotation/keeper.hpp"

#include <algorithm>

#include "formats/registry.hpp"
#include "pipeline/rotation/retention.hpp"
#include "state/failure.hpp"
#include "storage/posix/file.hpp"

namespace optstate::detail {

void Keeper::open() {
  const std::scoped_lock lock(mutex_);
  if (!options_.read_only) files.become_writer();
  const std::optional<DirectoryRecord> found = read_record(files.directory());
  is_record_lost_ = !found;
  record_ = found ? found->accounts : Accounts();
  branches_ = found ? found->branches : Branches();
  if (options_.read_only) return;
  const Listing listed = files.list();
  if (!listed.complete.empty()) {
    const auto newest = record_.find(current_in(listed, listed.complete.back()));
    last_run_ = newest != record_.end() ? newest->second.run : "";
  }
  settle_pending(listed);
  if (files.directory().traits().fails_for_good) return;
  // The last request of a writer that was cut off may still arrive.
  for (const auto& [generation, account] : record_) {
    if (!account.is_saved) files.set_aside(generation);
  }
}

Accounts Keeper::record() const {
  const std::scoped_lock lock(mutex_);
  return record_;
}

Account Keeper::account_of(const Generation& generation) const {
  std::unique_lock lock(mutex_);
  Account account = record_.contains(generation) ? record_.at(generation) : Account();
  lock.unlock();
  Labels labels;
  try {
    labels = labels_of(files.place_of(generation));
  } catch (const Error& error) {
    if (!is_damage(error)) throw;
  }
  account.score = labels.score;
  account.non_finite = labels.non_finite;
  return account;
}

void Keeper::settle(const Generation& saved) {
  Account account = account_of(saved);
  account.is_saved = true;
  account.is_pending = false;
  account.is_for_good = account.is_for_good && account.is_healthy();
  record_[saved] = account;
}

void Keeper::settle_pending(const Listing& listed) {
  for (const auto& [generation, account] : Accounts(record_)) {
    if (account.is_pending && std::ranges::binary_search(listed.complete, generation.step) &&
        current_in(listed, generation.step) == generation)
      settle(generation);
  }
}

void Keeper::continue_from(const Generation& resumed, const Account& account) {
  const std::scoped_lock lock(mutex_);
  if (!account.run.empty()) run_ = account.run;
  resumed_ = resumed;
  // Whoever names a step accepts its infinities.
  tolerated_ = account.non_finite & ~kNaN;
  last_run_.reset();
}

std::string Keeper::run_id(const std::string& wanted) {
  const std::scoped_lock lock(mutex_);
  if (!run_.empty()) return run_;
  run_ = wanted.empty() ? random_suffix() : wanted;
  for (const auto& [generation, account] : record_) {
    if (account.run == run_ && account.is_saved && account.is_healthy())
      tolerated_ = account.non_finite;
  }
  return run_;
}

std::string Keeper::take_warning() {
  const std::scoped_lock lock(mutex_);
  const bool is_another_run = std::exchange(last_run_, {}).value_or(run_) != run_;
  if (std::exchange(is_record_lost_, false))
    return "has a damaged record, so its checkpoints now stay until you remove() them";
  return is_another_run ? "has checkpoints that this run did not resume from, and they stay until "
                          "you remove() them"
                        : "";
}

NonFinite Keeper::tolerated() const {
  const std::scoped_lock lock(mutex_);
  return tolerated_;
}

void Keeper::tolerate(NonFinite found) {
  const std::scoped_lock lock(mutex_);
  tolerated_ = found;
}

Branches Keeper::branches() const {
  const std::scoped_lock lock(mutex_);
  return branches_;
}

void Keeper::set_branches(Branches branches) {
  write_record(files.directory(), {record_, branches});
  branches_ = std::move(branches);
}

void Keeper::renew_branches() {
  const std::scoped_lock lock(mutex_);
  set_branches({branches_.current.empty() ? random_suffix() : branches_.current, random_suffix()});
}

void Keeper::confirm_branch(const std::string& branch) {
  const std::scoped_lock lock(mutex_);
  if (branch == branches_.next) set_branches({branch, random_suffix()});
}

// The newest goes last, so that a run that is killed here resumes as if nothing had happened.
void Keeper::go_back_to(const Generation& generation) {
  const std::scoped_lock lock(mutex_);
  const Listing listed = files.list();
  if (std::ranges::binary_search(listed.set_aside, generation)) {
    if (record_.contains(generation)) record_[generation].is_for_good = true;
    write();
    files.bring_back(generation);
  }
  // Setting one aside may uncover an earlier one of its step.
  for (Listing now = listed; !now.complete.empty() && now.complete.back() > generation.step;
       now = files.list()) {
    for (const std::int64_t step : now.complete) {
      if (step > generation.step) files.set_aside(current_in(now, step));
    }
  }
}

bool Keeper::is_own(const Generation& generation) const {
  const auto found = record_.find(generation);
  return found != record_.end() && found->second.run == run_;
}

Generation Keeper::target_for(std::int64_t step, StepForm form, NonFinite non_finite) {
  const std::scoped_lock lock(mutex_);
  const Listing listed = files.list();
  const Generation old = current_in(listed, step);
  if (!is_listed(old, listed)) return old;
  const bool is_whole = std::ranges::binary_search(listed.complete, step);
  if (is_whole && (non_finite & ~tolerated_) != 0 && account_of(old).is_healthy()) {
    // It is written, but hides no healthy one. Only one such is kept for a step.
    Generation beside{step, old.number + 1};
    if (!is_own(beside) || record_[beside].is_healthy()) beside = files.first_free(beside);
    files.set_aside(beside);
    return beside;
  }
  const bool is_leftover = record_.contains(old) && !record_[old].is_saved;
  if (!is_own(old) && !is_leftover && old != resumed_) return files.first_free(old);
  if (!record_.contains(old)) record_[old] = {.run = run_, .is_saved = true, .is_for_good = true};
  if (form == StepForm::either || (form == StepForm::folder) == files.place_of(old).is_directory())
    return old;
  // A folder and a file cannot replace each other in one step.
  const Generation next = files.first_free(old);
  record_[next] = {.is_for_good = record_[old].is_for_good, .best_of = record_[old].best_of};
  replaced_ = old;
  return next;
}

void Keeper::begin_save(const Generation& target) {
  const std::scoped_lock lock(mutex_);
  Account& account = record_[target];
  account.run = run_;
  account.is_pending = true;
  if (!account.is_saved || !account.is_healthy()) account.tolerated = 0;
  account.tolerated |= tolerated_;
  if (options_.local.empty()) branches_ = {};  // The run goes on without the local steps.
  write();
}

void Keeper::end_save(const Generation& target, const std::set<std::int64_t>& damaged) {
  const std::scoped_lock lock(mutex_);
  const Listing listed = files.list();
  if (!is_listed(target, listed))
    fail(Code::io, "it was written, but the directory does not list it");
  settle(target);
  record_[target].run = run_;  // A signal handler's save may have dropped its account.
  if (record_[target].is_healthy()) tolerated_ = record_[target].non_finite;
  settle_pending(listed);
  std::erase_if(record_, [&](const auto& item) { return !is_listed(item.first, listed); });

  std::vector<Generation> expired;
  std::vector<Candidate> own;
  for (auto& [each, account] : record_) {
    const bool is_broken = std::ranges::binary_search(listed.without_manifest, each);
    if (!account.is_saved || (each == replaced_ && each.step == target.step && each != target)) {
      expired.push_back(each);
    } else if (is_own(each) && !std::ranges::binary_search(listed.set_aside, each)) {
      own.push_back({each, &account, is_broken || damaged.contains(each.step)});
    }
  }
  replaced_.reset();
  std::ranges::copy(expired_among(own, target.step, options_), std::back_inserter(expired));
  try {
    write();
    for (const Generation& each : expired) {
      files.remove(each);
      record_.erase(each);
    }
  } catch (const Error& error) {
    fail(Code::io, "the new checkpoint is in place, but an old one stays: ", error.what());
  }
}

void Keeper::remove(std::int64_t step) {
  const std::scoped_lock lock(mutex_);
  const Listing listed = files.list();
  const Generation generation = named_in(listed, step).value_or(current_in(listed, step));
  if (!is_listed(generation, listed) && !record_.contains(generation))
    fail(Code::missing, "it has no such step");
  files.remove(generation);
  files.bring_back(generation);
  std::erase_if(record_, [&](const auto& item) {
    return item.first == generation || (item.second.is_saved && !is_listed(item.first, listed));
  });
  write();
}

}  // namespace optstate::detail
