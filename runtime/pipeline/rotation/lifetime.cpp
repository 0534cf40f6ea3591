// Opening and closing a directory, with the threads that it may have.
#include <unistd.h>

#include <cmath>

#include "pipeline/rotation/cadence.hpp"
#include "pipeline/rotation/rotation.hpp"
#include "pipeline/save/background_save.hpp"
#include "pipeline/tiers/tiers.hpp"
#include "state/failure.hpp"
#include "state/interruption.hpp"

namespace optstate::detail {
namespace {

void require_sensible(const DirectoryOptions& options) {
  if (options.keep_last < 1 || options.keep_every < 0 || options.keep_best < 0)
    fail(Code::usage, "keep_last must be 1 or more, and keep_every and keep_best 0 or more");
  if (options.replicas.value_or(0) < 0 || options.durable_every < 0)
    fail(Code::usage, "replicas and durable_every must be 0 or more");
  if (options.every_steps < 0 || options.every_seconds < 0 || std::isnan(options.every_seconds))
    fail(Code::usage, "every_steps and every_seconds must be 0 or more");
  if (options.read_only && !options.local.empty())
    fail(Code::usage, "a read_only directory reads only durable copies, so it takes no local");
}

// Ranks that differ in these would wait for each other in different calls.
void require_same_on_all_ranks(const DirectoryOptions& options) {
  const std::string own =
      c10::str(options.local.empty() ? "no local"
                                     : c10::str("local, replicas=", options.replicas.value_or(1),
                                                ", durable_every=", options.durable_every,
                                                ", keep_every=", options.keep_every,
                                                ", keep_best=", options.keep_best),
               ", every_steps=", options.every_steps, ", every_seconds=", options.every_seconds,
               ", ", counted(options.on_signals.size(), "signal"));
  const std::vector<std::string> all = gathered(options.ranks, "CheckpointDirectory", {own});
  if (all.size() > 1)
    fail(Code::usage, "the ranks have different options: (", all[0], ") and (", all[1], ")");
}

}  // namespace

Rotation::Rotation(const std::filesystem::path& directory, const DirectoryOptions& options,
                   const Connect& connect)
    : options_(options), process_(::getpid()) {
  naming_action("cannot use the directory " + directory.string(), [&] {
    if (directory.empty()) fail(Code::io, "the path is empty");
    keeper_ = std::make_shared<Keeper>(Location(directory, options.storage).absolute(), options);
    require_sensible(options);
    require_same_on_all_ranks(options);
    if (options.every_steps > 0 || options.every_seconds > 0 || !options.on_signals.empty())
      cadence_ = std::make_shared<Cadence>(options);
    const Listing listed = agreed_listing("CheckpointDirectory", [&] {
      if (!options.read_only) keeper_->open();
    });
    if (!options.local.empty()) tiers_ = std::make_shared<Tiers>(keeper_, options, connect);
    if (const auto steps = with_local_steps(listed); !steps.empty()) newest_ = *steps.rbegin();
  });
}

Rotation::~Rotation() {
  if (is_inherited()) {
    // Their threads cannot be joined here, and their sockets are the parent's.
    if (tiers_ || cadence_) static_cast<void>(new (std::nothrow) std::pair(tiers_, cadence_));
    return;
  }
  if (std::uncaught_exceptions() > unwinding_) abandon();
  if (!tiers_ || is_closed_) return;
  pending_.reset();
  const bool was_told = has_copy_failed_;
  try {
    tiers_->copier().end();
    wait_for_copies();
  } catch (const Interrupted&) {
    put_off_interruption();
  } catch (...) {
    // It ends as a background save that nobody waited for.
    const auto rethrow = [failure = std::current_exception()](const WorkOptions&) {
      std::rethrow_exception(failure);
    };
    if (!was_told) static_cast<void>(write_in_background(rethrow, nullptr, {}));
  }
}

bool Rotation::is_inherited() const { return process_ != ::getpid(); }

void Rotation::require_own_threads() const {
  if (is_inherited())
    fail(Code::usage,
         "this directory was opened before a fork, and belongs to the parent process; open it in "
         "the process that saves");
}

void Rotation::wait() {
  if (const std::exception_ptr failure = finish_pending()) std::rethrow_exception(failure);
  wait_for_copies();
}

void Rotation::wait_for_copies() {
  if (!tiers_ || is_inherited()) return;
  try {
    tiers_->copier().wait();
  } catch (const Error&) {
    has_copy_failed_ = true;
    throw;
  }
}

// The failure of the last save must not cost the copy of the one before.
void Rotation::close() {
  const std::exception_ptr failure = finish_pending();
  if (!is_closed_.exchange(true) && tiers_ && !is_inherited()) {
    try {
      tiers_->copier().end();
      wait_for_copies();
    } catch (const Error&) {
      if (!failure) throw;
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void Rotation::abandon() {
  if (options_.ranks != nullptr && options_.ranks->size() > 1 && !is_preempted()) is_closed_ = true;
}

bool Rotation::due(std::int64_t step) {
  if (!cadence_)
    fail(Code::usage,
         "no save is ever due, since the directory has none of every_steps, "
         "every_seconds and on_signals");
  require_own_threads();
  return cadence_->due(step);
}

bool Rotation::is_preempted() const { return cadence_ && cadence_->is_preempted(); }

std::shared_ptr<void> Rotation::pause_clock() const {
  return cadence_ && !is_inherited() ? cadence_->pause() : nullptr;
}

}  // namespace optstate::detail
