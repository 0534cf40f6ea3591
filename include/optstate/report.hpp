#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <vector>

#include "optstate/value.hpp"

namespace optstate {

/// What a save cost this process.
struct SaveReport {
  /// Written to the checkpoint's files. Over all ranks, these add up to its size.
  std::uint64_t bytes = 0;
  /// From the call until the checkpoint was durable.
  double seconds = 0;
  /// Those for which training was held up: in the call, and in a step that waited for an
  /// overlapped copy.
  double seconds_blocked = 0;
};

/// The sums over the saves that succeeded.
struct SaveTotals : SaveReport {
  std::int64_t saves = 0;
};

/// What a load did, or in a dry run would do. From a Checkpoint or a Combined, each name starts
/// with its entry, as in `model/fc.weight`.
struct LoadReport {
  struct Renamed {
    std::string from;
    std::string to;
  };
  struct Changed {
    std::string option;  ///< As in `param_groups[0].lr`.
    Value before;        ///< None if the group lacked it.
    Value after;
  };

  std::vector<std::string> loaded{};
  std::vector<std::string> missing{};     ///< Live names that were left as they were.
  std::vector<std::string> unexpected{};  ///< Saved names that were skipped.
  std::vector<Renamed> renamed{};
  std::vector<Changed> changed{};
  /// Leftover fields, casts, cleared state, and options that were kept.
  std::vector<std::string> notes{};

  std::uint64_t bytes_mapped = 0;
  std::uint64_t bytes_copied = 0;
  /// Whether checksums covered every tensor byte that was loaded.
  bool payload_verified = false;
  bool dry_run = false;
  /// Of the whole call.
  double seconds = 0;
};

/// One line.
std::string to_string(const SaveReport& report);
std::ostream& operator<<(std::ostream& stream, const SaveReport& report);

/// A summary of a few lines. Long lists are shortened.
std::string to_string(const LoadReport& report);
std::ostream& operator<<(std::ostream& stream, const LoadReport& report);

}  // namespace optstate
