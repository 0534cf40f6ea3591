// What all ranks hold, joined and checked. It is the part of a save's plan that later saves reuse.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "formats/sharded/index.hpp"
#include "sharding/box_rows.hpp"
#include "sharding/merged_groups.hpp"
#include "sharding/messages.hpp"

namespace optstate::detail {

inline constexpr std::size_t kNoGroup = -1;

struct RunLayout {
  /// A holder of a box, and the position of that unit among the holder's shared ones.
  struct Holder {
    int rank;
    int position;
  };
  /// One box of an item that has replicas, with all ranks that hold it.
  struct Replicas {
    Box box;
    std::int64_t bytes;
    std::vector<Holder> holders;
  };
  struct HeldItem {
    std::vector<std::string> aliases{};
    std::optional<c10::DimVector> shape{};
    std::size_t group = kNoGroup;
    int first_rank = 0;
    std::size_t holder_count = 0;
    /// With a rank, a unit and its bytes for each. They give way to one of the next two.
    std::optional<BoxRows> rows{};
    std::string parts{};  // As the index has them, if each box has one holder.
    std::vector<Replicas> replicas{};
  };
  struct HeldEntry {
    Split split = Split::not_at_all;
    std::string kind{};
    std::int64_t version = 0;
    Dict<HeldItem> items{};
    HeldItem rest{};
    std::optional<PerRanks> per{};
    /// Pairs of groups that share items, and so must have equal options; and the problems if not.
    std::map<std::pair<std::size_t, std::size_t>, Dict<Problem>> overlapping_groups{};
  };

  /// Takes each rank's encoded EntryLayouts. Throws Error for gaps, overlaps, and ranks that
  /// contradict each other.
  RunLayout(const std::vector<std::string>& layouts, const MergedGroups& groups);

  Dict<HeldEntry> entries;
  /// By rank: the units that others hold too, and the bytes of all its other units.
  std::vector<Numbers> shared;
  Numbers own_bytes;
};

}  // namespace optstate::detail
