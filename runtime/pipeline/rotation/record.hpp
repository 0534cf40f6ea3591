// A directory's record of who wrote each checkpoint, and of why it stays.
#pragma once

#include <map>

#include "formats/labels.hpp"
#include "sharding/messages.hpp"
#include "storage/location.hpp"

namespace optstate::detail {

inline constexpr const char* kRecordName = "optstate-record";

struct Account {
  std::string run{};
  /// Whether a save of it has succeeded, and whether one has begun since the labels were read.
  bool is_saved = false;
  bool is_pending = false;

  bool is_for_good = false;
  /// It is among this many with the best scores. Only a writer that keeps as many may demote it.
  std::int64_t best_of = 0;

  std::optional<double> score{};
  NonFinite non_finite = 0;
  /// What the run had from its start, and so has not stopped being finite.
  NonFinite tolerated = kMask;

  bool is_healthy() const { return (non_finite & ~tolerated) == 0; }
};

/// A checkpoint that has no account is never removed or overwritten unasked.
using Accounts = std::map<Generation, Account>;

/// Which steps of the local tier belong to this directory. Each carries the name of a branch, and a
/// run takes a new one when it leaves steps behind. Both are empty without a tier.
struct Branches {
  std::string current{};
  /// Named ahead, so that taking it needs no wait for the store. Any step that has it shows that
  /// it is the current one.
  std::string next{};
};

struct DirectoryRecord {
  Accounts accounts{};
  Branches branches{};
};

/// Empty if there is none. Nothing if it is damaged.
std::optional<DirectoryRecord> read_record(const Location& directory);
void write_record(const Location& directory, const DirectoryRecord& record);

}  // namespace optstate::detail
