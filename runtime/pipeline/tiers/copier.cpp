#include "pipeline/tiers/copier.hpp"

#include <algorithm>

#include "formats/registry.hpp"
#include "pipeline/tiers/durable_copy.hpp"
#include "state/failure.hpp"

namespace optstate::detail {
namespace {

// With the one under way. Each keeps its local files from being reused.
constexpr std::size_t kMostWaiting = 4;

std::string end_key(const LocalStep& step) { return "end/" + step.name(); }

}  // namespace

Copier::Copier(LocalFolder& folder, Keeper& keeper, const Ranks* ranks)
    : folder_(folder), keeper_(keeper), side_(ranks) {
  side_.start([this] { run(); });
}

void Copier::add(Pin step, Need need, bool is_healthy) {
  const std::scoped_lock lock(side_.mutex);
  // An unhealthy step takes the place of no healthy one.
  last_ones_.resize(!is_healthy && is_first_healthy_ && !last_ones_.empty() ? 1 : 0);
  is_first_healthy_ = is_healthy || !last_ones_.empty();
  last_ones_.push_back(std::move(step));
  if (need == Need::at_the_end) return;
  queue_last_ones();
  queue_.back().need = is_healthy ? need : Need::usual;
  while (queue_.size() > kMostWaiting) drop_least_needed();
  side_.changed.notify_all();
}

void Copier::forget(const std::function<bool(const LocalStep&)>& is_meant) {
  const std::scoped_lock lock(side_.mutex);
  std::erase_if(last_ones_, [&](const Pin& step) { return is_meant(*step); });
}

bool Copier::drop_one() {
  const std::scoped_lock lock(side_.mutex);
  return drop_least_needed();
}

// The newest stays on every rank, so the ranks always have one in common in the end.
bool Copier::drop_least_needed() {
  auto least = queue_.end();
  for (auto each = queue_.begin(); each != queue_.end() && each + 1 != queue_.end(); ++each) {
    if (each->step != in_flight_ && (least == queue_.end() || each->need < least->need))
      least = each;
  }
  if (least == queue_.end()) return false;
  if (!std::exchange(is_behind_, true) || least->need == Need::kept)
    warnings_.push_back(c10::str("the copies to ", keeper_.files.directory().text(),
                                 " have fallen behind, so step ", least->step->step,
                                 " gets none, and later ones may not"));
  queue_.erase(least);
  return true;
}

void Copier::set_damaged(std::set<std::int64_t> steps) {
  const std::scoped_lock lock(side_.mutex);
  damaged_ = std::move(steps);
}

void Copier::confirm_later(std::string branch) {
  const std::scoped_lock lock(side_.mutex);
  unconfirmed_ = std::move(branch);
  side_.changed.notify_all();
}

void Copier::queue_last_ones() {
  for (Pin& step : std::exchange(last_ones_, {})) queue_.push_back({std::move(step), Need::kept});
}

void Copier::end() {
  std::unique_lock lock(side_.mutex);
  if (last_ones_.empty()) return;
  const std::string key = end_key(*last_ones_.back());
  queue_last_ones();
  side_.changed.notify_all();
  lock.unlock();
  if (side_.connection() != nullptr) side_.connection()->put(key, "");
}

void Copier::wait() {
  std::unique_lock lock(side_.mutex);
  const std::int64_t begun = attempts_;
  is_awaited_ = !queue_.empty();
  side_.wait_until(lock, [&] { return queue_.empty() || (failure_ && last_failed_ > begun); });
  is_awaited_ = false;
  const std::optional<Error> failure = queue_.empty() ? std::exchange(loss_, {}) : failure_;
  if (failure) throw Error(*failure);
}

std::vector<std::string> Copier::take_warnings() {
  const std::scoped_lock lock(side_.mutex);
  return std::exchange(warnings_, {});
}

void Copier::run() {
  std::unique_lock lock(side_.mutex);
  while (!side_.is_stopping()) {
    !queue_.empty() && (is_awaited_ || Clock::now() >= retry_at_) ? attempt(lock) : idle(lock);
    if (side_.is_stopping() || (!queue_.empty() && (is_awaited_ || !failure_))) continue;
    side_.changed.wait_for(lock, std::chrono::milliseconds(500));
  }
}

void Copier::idle(std::unique_lock<std::mutex>& lock) {
  const std::string branch = unconfirmed_;
  const Pin last = last_ones_.empty() ? nullptr : last_ones_.back();
  lock.unlock();
  const bool has_ended = last && side_.hears(end_key(*last));
  Problems of_store;  // The next copy reports these.
  if (!branch.empty()) collect_problems("", of_store, [&] { keeper_.confirm_branch(branch); });
  lock.lock();
  if (of_store.empty() && unconfirmed_ == branch) unconfirmed_.clear();
  if (has_ended && !last_ones_.empty() && last_ones_.back() == last) queue_last_ones();
}

void Copier::attempt(std::unique_lock<std::mutex>& lock) {
  std::vector<Pin> waiting;
  for (const Waiting& each : queue_) waiting.push_back(each.step);
  const std::set<std::int64_t> damaged = damaged_;
  in_flight_ = waiting.front();
  is_awaited_ = false;
  ++attempts_;
  lock.unlock();
  Pin chosen;
  const std::optional<Error> error = side_.call("copy", [&](Collective& collective) {
    copy_durably(waiting, chosen, folder_, keeper_, damaged, collective);
  });
  lock.lock();
  in_flight_.reset();
  if (error) note_failure(*error, chosen);
  if (chosen && (!error || is_damage(*error))) {
    std::erase_if(queue_, [&](const Waiting& each) { return each.step->serial <= chosen->serial; });
    if (!error) damaged_.erase(chosen->step);
    if (error) loss_ = failure_;
    failure_.reset();
    failures_in_a_row_ = 0;
    retry_at_ = {};
    is_behind_ = is_behind_ && !queue_.empty();
  }
  side_.changed.notify_all();
}

void Copier::note_failure(const Error& error, const Pin& chosen) {
  last_failed_ = attempts_;
  retry_at_ = Clock::now() + std::chrono::seconds(1 << std::min(failures_in_a_row_++, 3));
  if (failure_ && error.code() == Code::cancelled) return;  // A rank has left because of that.
  const std::int64_t step = (chosen ? chosen : queue_.front().step)->step;
  const Error named(c10::str("cannot copy step ", step, " to ", keeper_.files.directory().text()),
                    error.problems());
  if (!failure_ || is_damage(error))
    warnings_.push_back(c10::str(named.what(), is_damage(error) ? "" : "; it will be tried again"));
  failure_ = named;
}

}  // namespace optstate::detail
