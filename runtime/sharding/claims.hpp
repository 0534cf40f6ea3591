// Rank 0's side of a load: whether the ranks together take all that was saved.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "optstate/value.hpp"
#include "state/box.hpp"

namespace optstate::detail {

/// The claims on one entry.
class Claims {
 public:
  explicit Claims(std::size_t item_count) : items_(item_count) {}

  /// What a rank's LocalView::claims() gave.
  void add(const Value& claims);

  /// The positions of the items that no rank takes.
  std::vector<std::int64_t> unclaimed() const;
  /// By position, for each item whose live shards overlap or leave a gap that is not allowed.
  Map faults(bool allow_gaps) const;

 private:
  struct Claimed {
    bool whole = false;
    std::map<std::vector<std::int64_t>, std::set<std::vector<std::int64_t>>> boxes_by_shape;
  };

  std::vector<Claimed> items_;
};

}  // namespace optstate::detail
