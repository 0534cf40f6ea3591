// Which ranks share a local folder, and where each rank's replicas go.
#pragma once

#include <vector>

#include "optstate/ranks.hpp"
#include "storage/location.hpp"

namespace optstate::detail {

class NodeMap {
 public:
  /// Collective. Each rank leaves a mark, named after `word`, and sees whose marks its folder has.
  NodeMap(const Ranks* ranks, const Location& folder, const std::string& word);

  int count() const { return static_cast<int>(members_.size()); }
  int rank() const { return rank_; }
  int rank_count() const { return static_cast<int>(node_of_.size()); }
  /// The lowest rank of a node looks after what is no rank's own.
  bool is_leader() const { return tends(-1); }

  /// The rank that writes and removes the files of `origin` on the node of `neighbour`.
  int tender(int neighbour, int origin) const;
  bool tends(int origin) const { return tender(rank_, origin) == rank_; }
  /// The ranks that hold replicas of `origin`, each on another node. There are fewer than count().
  std::vector<std::int64_t> holders(int origin, int replicas) const;

 private:
  int rank_;
  std::vector<std::vector<int>> members_;
  std::vector<std::size_t> node_of_;
  std::vector<std::size_t> position_;
};

}  // namespace optstate::detail
