#include "pipeline/rotation/cadence.hpp"

#include <algorithm>

#include "state/failure.hpp"

namespace optstate::detail {
namespace {

bool is_before(const Answered& a, const Answered& b) {
  return std::pair(a.rewinds, a.step) < std::pair(b.rewinds, b.step);
}

std::vector<Answered> furthest_of(const Inbox<Answered>& inbox) {
  Answered furthest;
  bool is_signalled = false;
  for (int rank = 0; rank < inbox.size(); ++rank) {
    const Answered theirs = inbox.from(rank);
    furthest = std::max(furthest, theirs, is_before);
    is_signalled = is_signalled || theirs.is_signalled;
  }
  furthest.is_signalled = is_signalled;
  return {furthest};
}

}  // namespace

Cadence::Cadence(const DirectoryOptions& options)
    : every_steps_(options.every_steps),
      every_seconds_(options.ranks == nullptr || options.ranks->rank() == 0 ? options.every_seconds
                                                                            : 0),
      signals_(options.on_signals),
      side_(options.every_seconds > 0 || !options.on_signals.empty() ? options.ranks : nullptr) {
  if (side_.connection() != nullptr) side_.start([this] { watch(); });
}

bool Cadence::has_reason() const {
  return signals_.count() != signals_seen_ || (every_seconds_.count() > 0 && decided_.empty() &&
                                               since_ && Clock::now() - *since_ >= every_seconds_);
}

bool Cadence::due(std::int64_t step) {
  std::unique_lock lock(side_.mutex);
  const bool is_alone = side_.connection() == nullptr;
  if (step == reached_.step && (was_due_ || !is_alone)) return was_due_;
  if (!is_alone) {
    const auto is_settled = [&] { return !is_deciding_ && !has_reason(); };
    side_.wait_until(lock, [&] { return failure_ || is_settled(); });
    // Once a rank has closed the directory, no save can follow.
    if (failure_ && failure_->code() != Code::cancelled && !is_settled())
      throw Error("cannot tell whether a save is due", failure_->problems());
  } else if (has_reason()) {
    const std::uint64_t signals = signals_.count();
    decided_.push_back({-1, 0, std::exchange(signals_seen_, signals) != signals});
  }
  reached_ = {reached_.rewinds + (step < reached_.step ? 1 : 0), step};
  was_due_ = every_steps_ != 0 && step % every_steps_ == 0;
  for (; !decided_.empty() && is_before(decided_.front(), reached_);
       decided_.erase(decided_.begin())) {
    was_due_ = true;
    if (decided_.front().is_signalled) is_preempted_ = true;
  }
  if (was_due_) since_ = Clock::now();
  return was_due_;
}

std::shared_ptr<void> Cadence::pause() {
  const std::scoped_lock lock(side_.mutex);
  since_.reset();
  return {this, [this](void*) {
            const std::scoped_lock ending(side_.mutex);
            since_ = Clock::now();
          }};
}

void Cadence::watch() {
  using namespace std::chrono_literals;
  Connection& connection = *side_.connection();
  // All ranks ask one server, so each asks less often where there are many.
  const auto interval = 10ms + (connection.size * 200us);
  std::unique_lock lock(side_.mutex);
  for (std::int64_t round = 0; !failure_;) {
    side_.changed.wait_for(lock, interval, [&] { return side_.is_stopping() || has_reason(); });
    if (side_.is_stopping()) return;
    const bool calls = has_reason();
    const std::string key = "due/" + std::to_string(round);
    lock.unlock();
    const bool is_called = calls || side_.hears(key);
    lock.lock();
    if (!is_called) continue;
    ++round;
    is_deciding_ = true;
    const std::uint64_t signals = signals_.count();
    Answered reached{reached_.rewinds, reached_.step, signals != signals_seen_};
    lock.unlock();
    std::optional<Error> failure = side_.call("due", [&](Collective& collective) {
      if (calls) connection.put(key, "");
      reached = collective.exchange(reached, [&](const auto& inbox) {
        connection.erase(key);
        return furthest_of(inbox);
      });
    });
    lock.lock();
    failure_ = std::move(failure);
    is_deciding_ = failure_.has_value();
    signals_seen_ = signals;
    if (!failure_) decided_.push_back(reached);
    side_.changed.notify_all();
  }
}

}  // namespace optstate::detail
