#include "pipeline/tiers/nodes.hpp"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "pipeline/tiers/messages.hpp"
#include "sharding/collective.hpp"
#include "state/failure.hpp"

namespace optstate::detail {
namespace {

Numbers leaders_by_folder(const Ranks* ranks, const Location& folder, const std::string& word) {
  Collective collective(ranks, {"CheckpointDirectory"});
  const auto mark_of = [&](std::int64_t rank) {
    return folder / ("mark-" + word + "-" + std::to_string(rank));
  };
  const auto tidy =
      c10::make_scope_exit([&] { quietly([&] { mark_of(collective.rank()).remove(); }); });
  Numbers leaders;
  collective.guard([&] {
    mark_of(collective.rank()).replace("");
    collective.agree();
    FindNodes own;
    while (own.leader < collective.rank() && !mark_of(own.leader).is_taken()) ++own.leader;
    leaders = collective.exchange(own, [](const Inbox<FindNodes>& inbox) {
      Numbers all;
      for (int rank = 0; rank < inbox.size(); ++rank) all.push_back(inbox.from(rank).leader);
      return std::vector<Numbers>(1, all);
    });
  });
  return leaders;
}

}  // namespace

NodeMap::NodeMap(const Ranks* ranks, const Location& folder, const std::string& word)
    : rank_(ranks != nullptr ? ranks->rank() : 0) {
  for (const std::int64_t leader : leaders_by_folder(ranks, folder, word)) {
    const int rank = rank_count();
    if (leader == rank) members_.emplace_back();
    node_of_.push_back(leader == rank ? members_.size() - 1 : node_of_.at(leader));
    position_.push_back(members_[node_of_.back()].size());
    members_[node_of_.back()].push_back(rank);
  }
}

int NodeMap::tender(int neighbour, int origin) const {
  const std::vector<int>& members = members_[node_of_[neighbour]];
  return members[origin < 0 || origin >= rank_count() ? 0 : position_[origin] % members.size()];
}

Numbers NodeMap::holders(int origin, int replicas) const {
  Numbers found;
  for (int distance = 1; distance <= replicas; ++distance)
    found.push_back(tender(members_[(node_of_[origin] + distance) % count()].front(), origin));
  return found;
}

}  // namespace optstate::detail
