// Rank 0's side of sharded saves: who writes what. It does no I/O.
#pragma once

#include "sharding/collective.hpp"
#include "sharding/run_layout.hpp"

namespace optstate::detail {

/// One plan serves save after save, and joins the ranks' layouts again only when one has changed.
/// Once a function has thrown, the plan is of no further use.
class SavePlan {
 public:
  /// Throws Error for gaps, overlaps, and ranks that contradict each other.
  std::vector<Offer::Reply> take_offers(const Inbox<Offer>& inbox);

  struct Orders {
    std::vector<Fingerprints::Reply> replies{};
    IndexWriter index{};
    Problems drifted{};  ///< Replicas that must be equal and are not. The first holder writes them.
  };
  Orders assign_writers(const Inbox<Fingerprints>& inbox, const std::string& id) const;

 private:
  std::string name_;
  std::vector<std::string> layouts_;
  MergedGroups groups_;
  Mesh mesh_;
  std::optional<RunLayout> joined_;
};

}  // namespace optstate::detail
