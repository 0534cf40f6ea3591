#include "pipeline/rotation/step_files.hpp"

#include <algorithm>
#include <map>

#include "formats/sharded/sharded_files.hpp"
#include "pipeline/rotation/record.hpp"
#include "pipeline/rotation/step_names.hpp"
#include "storage/posix/atomic_file.hpp"

namespace optstate::detail {
namespace {

// Killed saves and removals leave their folders among the newest. Each question costs a request.
constexpr std::size_t kMostFoldersAsked = 16;

bool is_own_name(const std::string& name) {
  return generation_named(name) || generation_marked_by(name) || name == kRecordName;
}

Generation current_among(const std::vector<Generation>& current, std::int64_t step) {
  const auto found = std::ranges::lower_bound(current, step, {}, &Generation::step);
  return found != current.end() && found->step == step ? *found : Generation{step};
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
  return current_among(current_, step);
}

Location StepFiles::place_of(const Generation& generation) const {
  return directory_ / name_of(generation);
}

Location StepFiles::marker_of(const Generation& generation) const {
  return directory_ / name_of(generation).append(kSetAsideSuffix);
}

bool StepFiles::has_manifest(const Generation& generation) {
  std::unique_lock lock(mutex_);
  if (with_manifest_.contains(generation)) return true;
  lock.unlock();
  if (!is_sharded(place_of(generation))) return false;
  lock.lock();
  if (is_writer_ && !directory_.traits().is_cheap_to_ask) with_manifest_.insert(generation);
  return true;
}

// A step's checkpoint is its last whole one with no marker.
Listing StepFiles::list_once() {
  std::set<Generation> marked;
  std::map<Generation, bool, std::greater<>> is_folder;
  for (const auto& [name, kind] : directory_.list_kinds(is_own_name)) {
    if (const auto generation = generation_marked_by(name)) marked.insert(*generation);
    if (const auto generation = generation_named(name)) is_folder[*generation] = kind;
  }
  std::map<std::int64_t, std::int64_t> numbers;
  for (const Generation& each : marked) numbers[each.step] = each.number + 1;
  Listing found;
  for (const auto& [each, kind] : is_folder) {
    const bool must_ask =
        directory_.traits().is_cheap_to_ask || found.complete.size() < kMostFoldersAsked;
    if (marked.contains(each) || (!found.complete.empty() && found.complete.back() == each.step)) {
      found.set_aside.push_back(each);
    } else if (!kind || !must_ask || has_manifest(each)) {
      found.complete.push_back(each.step);
      numbers[each.step] = each.number;
    } else if (place_of(each).is_directory()) {  // A store may go on listing an emptied folder.
      found.without_manifest.push_back(each);
      numbers[each.step] = each.number;
    }
  }
  for (const auto& [step, number] : numbers) {
    if (number > 1) found.current.push_back({step, number});
  }
  std::ranges::reverse(found.complete);
  std::ranges::reverse(found.set_aside);
  std::ranges::reverse(found.without_manifest);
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

Generation StepFiles::first_free(Generation wanted) const {
  while (place_of(wanted).is_taken() || place_of(wanted).is_directory() ||
         marker_of(wanted).is_taken())
    ++wanted.number;
  return wanted;
}

void StepFiles::set_aside(const Generation& generation) const {
  if (!marker_of(generation).is_taken()) marker_of(generation).replace("");
}

void StepFiles::bring_back(const Generation& generation) const {
  marker_of(generation).remove();
  directory_.sync_directory();
}

// A link is removed, and never what it points to.
void StepFiles::remove(const Generation& generation) {
  {
    const std::scoped_lock lock(mutex_);
    with_manifest_.erase(generation);
  }
  const Location place = place_of(generation);
  place.is_directory(Links::keep) ? FileSet(place, kShardedSet).remove() : place.remove();
}

bool is_listed(const Generation& generation, const Listing& listing) {
  return std::ranges::binary_search(listing.set_aside, generation) ||
         std::ranges::binary_search(listing.without_manifest, generation) ||
         named_in(listing, generation.step) == generation;
}

Generation current_in(const Listing& listing, std::int64_t step) {
  return current_among(listing.current, step);
}

std::optional<Generation> named_in(const Listing& listing, std::int64_t step) {
  if (std::ranges::binary_search(listing.complete, step)) return current_in(listing, step);
  const auto set_aside = std::ranges::equal_range(listing.set_aside, step, {}, &Generation::step);
  return set_aside.empty() ? std::nullopt : std::optional(set_aside.back());
}

}  // namespace optstate::detail
