#include "pipeline/rotation/step_files.hpp"

#include <algorithm>

#include "formats/registry.hpp"
#include "formats/sharded/sharded_files.hpp"
#include "pipeline/rotation/step_names.hpp"
#include "state/failure.hpp"
#include "storage/posix/atomic_file.hpp"

namespace optstate::detail {
namespace {

bool is_own_name(const std::string& name) {
  return generation_named(name) || generation_marked_by(name);
}

}  // namespace

void StepFiles::become_writer() {
  directory_.make_directory();
  lock_ = directory_.lock();
  is_writer_ = true;
  for (const std::string& name : directory_.list()) {
    if (is_own_name(target_of_temporary(name).value_or(""))) (directory_ / name).remove();
  }
}

Generation StepFiles::current(std::int64_t step) const {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(current_, step, &Generation::step);
  return found == current_.end() ? Generation{step} : *found;
}

Location StepFiles::place_of(std::int64_t step) const { return place_of(current(step)); }

Location StepFiles::place_of(const Generation& generation) const {
  return directory_ / name_of(generation);
}

StepFiles::Known StepFiles::known(const Generation& generation) const {
  const std::scoped_lock lock(mutex_);
  const auto found = known_.find(generation);
  return found == known_.end() ? Known() : found->second;
}

void StepFiles::remember(const Generation& generation, const Known& facts) {
  const std::scoped_lock lock(mutex_);
  if (is_writer_) known_[generation] = facts;
}

bool StepFiles::has_manifest(const Generation& generation) {
  Known facts = known(generation);
  if (!facts.has_manifest || directory_.traits().is_cheap_to_ask)
    facts.has_manifest = is_sharded(place_of(generation));
  remember(generation, facts);
  return facts.has_manifest;
}

Listing StepFiles::list_once() {
  std::set<Generation> marked;
  std::map<Generation, bool> is_directory;
  for (const auto& [name, kind] : directory_.list_kinds(is_own_name)) {
    if (const auto generation = generation_marked_by(name)) marked.insert(*generation);
    if (const auto generation = generation_named(name)) is_directory[*generation] = kind;
  }
  // A step's checkpoint is its last one with no marker, or else the next that will be saved.
  std::map<std::int64_t, std::int64_t> numbers;
  for (const Generation& each : marked) numbers[each.step] = each.number + 1;
  for (const auto& [each, kind] : is_directory) {
    if (!marked.contains(each)) numbers[each.step] = each.number;
  }
  Listing found;
  for (const auto& [step, number] : numbers) {
    if (number > 1) found.current.push_back({step, number});
  }
  for (const auto& [each, kind] : is_directory) {
    if (each.number != numbers.at(each.step)) {
      found.set_aside.push_back(each);
    } else if (!kind || has_manifest(each)) {
      found.complete.push_back(each.step);
    } else if (place_of(each).is_directory()) {
      found.without_manifest.push_back(each.step);  // A store may go on listing an emptied folder.
    }
  }
  return found;
}

// One pass could miss both the checkpoint that a writer adds and the one that it then removes.
Listing StepFiles::list() {
  Listing found = list_once();
  for (int attempt = 0; attempt < 100 && !is_writer(); ++attempt) {
    if (std::exchange(found, list_once()) == found) break;
  }
  adopt(found);
  return found;
}

void StepFiles::adopt(const Listing& listing) {
  const std::scoped_lock lock(mutex_);
  current_ = listing.current;
}

std::map<std::int64_t, double> StepFiles::scores(const Numbers& steps) {
  std::map<std::int64_t, double> found;
  for (const std::int64_t step : steps) {
    Known facts = known(current(step));
    try {
      if (!std::exchange(facts.has_read_score, true)) facts.score = score_of(place_of(step));
    } catch (const Error& error) {
      const bool is_damaged = error.code() == Code::damaged || error.code() == Code::bad_format;
      if (!is_damaged && (is_writer_ || std::ranges::count(list().complete, step) > 0)) throw;
    }
    remember(current(step), facts);
    if (facts.score) found[step] = *facts.score;
  }
  return found;
}

// The newest goes last, so that a run that is killed here resumes as if nothing had happened.
void StepFiles::set_aside_after(std::int64_t step) {
  for (const std::int64_t later : list().complete) {
    if (later <= step) continue;
    (directory_ / name_of(current(later)).append(kSetAsideSuffix)).replace("");
  }
}

void StepFiles::forget(std::int64_t step) {
  const Generation generation = current(step);
  const std::scoped_lock lock(mutex_);
  known_.erase(generation);
}

// A link is removed, and never what it points to.
void StepFiles::remove(std::int64_t step) {
  forget(step);
  const Location place = place_of(step);
  place.is_directory(Links::keep) ? FileSet(place, kShardedSet).remove() : place.remove();
}

std::set<std::int64_t> StepFiles::best_of(const Numbers& steps, std::int64_t count) {
  std::set<std::pair<double, std::int64_t>> ranked;
  for (const auto& [step, score] : scores(count > 0 ? steps : Numbers()))
    ranked.emplace(score, step);
  std::set<std::int64_t> best;
  for (const auto& [score, step] : ranked) {
    if (std::ssize(best) < count) best.insert(step);
  }
  return best;
}

void StepFiles::remove_old(std::int64_t newest, const std::set<std::int64_t>& damaged,
                           const DirectoryOptions& options) {
  forget(newest);  // A listing during a background save has seen the step as it was before.
  try {
    const Listing all = list();
    Numbers sound = all.complete;
    std::erase_if(sound, [&](std::int64_t step) { return damaged.contains(step); });
    const std::set<std::int64_t> best = best_of(sound, options.keep_best);
    std::int64_t kept = 0;
    for (auto step = all.complete.rbegin(); step != all.complete.rend(); ++step) {
      if (*step > newest) continue;
      const bool stays_for_good = options.keep_every != 0 && *step % options.keep_every == 0;
      if (kept < options.keep_last) {
        kept += damaged.contains(*step) ? 0 : 1;
      } else if (!stays_for_good && !best.contains(*step)) {
        remove(*step);
      }
    }
    for (const std::int64_t step : all.without_manifest) {
      if (step < newest) remove(step);
    }
  } catch (const Error& error) {
    fail(Code::io, "the new checkpoint is in place, but an old one stays: ", error.what());
  }
}

}  // namespace optstate::detail
