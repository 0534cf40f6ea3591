#include "pipeline/load/changes.hpp"

#include <algorithm>

#include "pipeline/attributes.hpp"
#include "state/compare.hpp"
#include "state/interruption.hpp"

namespace optstate::detail {
namespace {

// Modules come first, since other entries may read their weights.
int turn_of(const Planned& entry) {
  const Role role = entry.member->about.role;
  if (role == Role::generator) return entry.member->is_implicit ? 2 : 3;
  return role == Role::module ? 0 : 1;
}

}  // namespace

bool finishing_first(const std::function<void()>& action) {
  try {
    action();
    return true;
  } catch (const Interrupted&) {
    put_off_interruption();
    return false;
  }
}

Changes::Changes(Load& load) : load_(load) {
  for (const Planned& entry : load.planned) changes_.push_back({&entry});
  std::ranges::stable_sort(changes_, {},
                           [](const Change& change) { return turn_of(*change.entry); });
}

bool Changes::is_yet_to_be_filled(const at::Tensor& tensor) {
  if (!unfilled_) {
    unfilled_.emplace();
    for (const at::Tensor& live : load_.transfer.overwritten())
      unfilled_->insert(live.storage().unsafeGetStorageImpl());
  }
  return unfilled_->contains(tensor.storage().unsafeGetStorageImpl());
}

void Changes::apply(Change& change) {
  const Planned& entry = *change.entry;
  load_.on_behalf_of(entry, [&] {
    change.journal.watch([&] { entry.member->participant->apply(entry.attributes); },
                         [&](const at::Tensor& tensor) {
                           change.is_stale = change.is_stale || is_yet_to_be_filled(tensor);
                         });
  });
  load_.throw_problems();
}

void Changes::confirm(const Change& change) {
  const Member& member = *change.entry->member;
  const auto evidence_now = [&] {
    std::optional<Evidence> evidence;
    load_.run.keeping_generators(member, [&] { evidence = member.participant->confirm(); });
    return evidence;
  };
  load_.on_behalf_of(*change.entry, [&] {
    // Attributes may follow from the weights.
    if (!change.is_stale || is_repeating_)
      compare_attributes(change.entry->attributes, member, load_);
    const std::optional<Evidence> evidence = evidence_now();
    if (!evidence) return;
    std::vector<std::string> paths = differences_from_given(evidence->given, evidence->found);
    if (paths.empty()) return;
    // What differs from one reading to the next, such as a clock, says nothing.
    const std::vector<std::string> unsteady =
        differences_from_given(evidence->found, evidence_now().value_or(*evidence).found);
    std::erase_if(paths, [&](const auto& path) { return std::ranges::count(unsteady, path) > 0; });
    for (const std::string& path : paths) {
      const std::string what = (path.empty() ? "it" : path) + " reads back differently";
      if (evidence->has_hooks) return load_.warn("after its load hooks, " + what);
      load_.add({.code = Code::diverged, .message = "did not keep its state: " + what});
    }
  });
  load_.throw_problems();
}

Tried Changes::try_out() {
  Tried tried{.loads_any = load_.loads_any()};
  load_.resizes.apply();
  const Change* last = nullptr;
  try {
    while (begun_ < changes_.size()) {
      last = &changes_[begun_];
      apply(changes_[begun_++]);
    }
    for (const Change& change : changes_) confirm(*(last = &change));
  } catch (const Error&) {
    if (!last->is_stale) throw;
    tried.has_failed = true;
  }
  for (const Change& change : changes_) {
    if (change.is_stale) tried.stale.push_back(change.entry->label);
  }
  return tried;
}

void Changes::prepare_repeat(const Tried& all) {
  for (Change& change : changes_) {
    // On all ranks alike, since an entry's code may be collective. It may also draw numbers.
    change.is_stale = all.has_failed || std::ranges::count(all.stale, change.entry->label) > 0 ||
                      (!all.stale.empty() && change.entry->member->about.role == Role::generator);
  }
  for (auto change = changes_.rbegin(); change != changes_.rend(); ++change) {
    if (!change->is_stale) continue;
    change->journal.restore();
  }
  if (!all.has_failed) return;
  for (const at::Tensor& live : load_.transfer.overwritten()) overwritten_.keep(live);
}

void Changes::repeat() {
  is_repeating_ = true;
  unfilled_.emplace();
  begun_ = changes_.size();
  for (Change& change : changes_) {
    if (change.is_stale) apply(change);
  }
  for (const Change& change : changes_) {
    if (change.is_stale) confirm(change);
  }
}

void Changes::undo_and_rethrow() {
  Problems problems;
  for (auto change = changes_.rbegin(); change != changes_.rend(); ++change)
    collect_problems(change->entry->label, problems, [&] { change->journal.restore(); });
  collect_problems("", problems, [&] { overwritten_.restore(); });
  load_.resizes.undo();
  // An undo that a signal cuts short starts again.
  for (std::size_t attempts = begun_ + 100; begun_ > 0 && attempts > 0; --attempts) {
    const Planned& entry = *changes_[begun_ - 1].entry;
    const auto undo = [&] { entry.member->participant->undo(); };
    if (finishing_first([&] { collect_problems(entry.label, problems, undo); })) --begun_;
  }
  if (problems.empty()) throw;
  for (Problem& problem : problems) problem.code = Code::partly_loaded;
  collect_problems("", problems, [] { throw; });
  throw Error("", std::move(problems));
}

}  // namespace optstate::detail
