#include "pipeline/whole/processes.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "pipeline/load/staging.hpp"
#include "state/interruption.hpp"
#include "state/per_process.hpp"

namespace optstate::detail {
namespace {

struct FirstSave {
  std::atomic<bool> is_over = false;
};

// A path on a disk may be another file on each host.
std::string key_of(const Location& target) {
  std::array<char, 256> host{};
  if (target.path().is_absolute()) ::gethostname(host.data(), host.size() - 1);
  return c10::str("optstate/saver/", host.data(), "/", target.text());
}

// Whether another rank has claimed the key too.
bool clashes(c10d::Store& store, const std::string& key, Place own) {
  const std::string rank = std::to_string(own.rank);
  const std::string clash = key + "/clash";
  if (store.compareSet(key, "", rank) != rank) store.set(clash, rank);
  if (per_process<FirstSave>().is_over.exchange(true)) return store.check({clash});
  const std::string savers = "optstate/savers";
  store.add(savers, 1);
  for (int waits = 100; waits > 0 && store.add(savers, 0) < own.size; --waits) {
    if (store.check({clash})) break;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    poll_interruption(Activity::waiting);
  }
  return store.check({clash});
}

}  // namespace

void record_saver(Document& document, const Run& run) {
  const Place own = run.front_end.place;
  if (run.is_checkpoint && own.size > 1 && run.has_own_state())
    document.insert(kSaverEntry, Value(Map{{"rank", own.rank}, {"ranks", own.size}}));
}

Origin take_origin(Document& document, Place loader) {
  const Entry* const record = document.find(kSaverEntry);
  if (record == nullptr || !std::holds_alternative<Value>(*record)) return {.loader = loader};
  const auto number = [&](const char* key) {
    return static_cast<int>(std::get<Value>(*record).as<Map>().at(key).as<std::int64_t>());
  };
  const Origin origin{{number("rank"), number("ranks")}, loader, true};
  document.erase(kSaverEntry);
  return origin;
}

void check_origin(Load& load) {
  const Origin& origin = load.origin;
  if (!origin.is_another_rank() && (!origin.is_recorded || origin.has_same_ranks())) return;
  const std::string what = origin.is_recorded ? c10::str("was saved by rank ", origin.saver.rank,
                                                         " of ", origin.saver.size)
                                              : "was saved by one process";
  const std::string here =
      c10::str(", and this is rank ", origin.loader.rank, " of ", origin.loader.size);
  const auto* const policy = std::get_if<OtherRanks>(&load.options.on_other_ranks);
  const bool is_allowed = policy != nullptr
                              ? *policy == OtherRanks::first
                              : load.options.allow_first_rank_values ||
                                    load.current().details->use == ViewDetails::Use::deal;
  if (!origin.is_recorded || !origin.is_another_rank() || is_allowed) return load.warn(what + here);
  load.add({.code = Code::unsupported, .message = what + here});
  load.hint =
      "save with the option ranks, so that each rank gets its own; or skip the entry, or "
      "set allow_first_rank_values";
}

void require_sole_saver(const Location& target, const Run& run) {
  const auto has_parts = [](const Member& member) { return member.each().front().is_part; };
  if (run.is_checkpoint && (run.has_own_state() || std::ranges::any_of(run.members, has_parts)))
    require_sole_writer(target, run);
}

void require_sole_writer(const Location& target, const Run& run) {
  if (!run.front_end.store) return;
  bool is_shared = false;
  try {
    is_shared = clashes(*run.front_end.store, key_of(target), run.front_end.place);
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): a dying job must still save.
  }
  if (!is_shared) return;
  throw Error(
      "",
      {{.code = Code::usage,
        .message = "several ranks save to this path, and it would hold only one rank's state"}},
      "pass the option ranks on all of them, or save on one rank only");
}

}  // namespace optstate::detail
