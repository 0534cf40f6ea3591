// Rank 0's side of an export: which tensor goes into which file, who writes that, and what the
// others must hand over to it. It does no I/O.
#pragma once

#include "optstate/dict.hpp"
#include "sharding/box_rows.hpp"
#include "sharding/collective.hpp"

namespace optstate::detail {

/// Call its functions in this order. They throw Error.
class ExportPlan {
 public:
  /// Refuses gaps, overlaps, and ranks that contradict each other.
  std::vector<OfferWeights::Reply> take_offers(const Inbox<OfferWeights>& inbox);

  /// Replicas that differ. The first holder's are written.
  struct Drift {
    Problems of_buffers;
    Problems of_others;
  };
  Drift compare(const Inbox<CompareWeights>& inbox);

  /// Returns the number of files.
  std::size_t cut_into_files(std::uint64_t most_bytes);
  /// If there is one file, rank 0 writes it.
  std::vector<CompareWeights::Reply> orders(const std::vector<std::string>& file_names,
                                            const std::string& id);

  /// By the tensors' names.
  const Dict<std::string>& files() const { return files_; }
  std::uint64_t total_bytes() const { return total_bytes_; }

 private:
  struct Weight {
    WeightPart first;
    int first_rank;
    BoxRows holders;  // Each with a rank and a position.
    bool has_drifted = false;
    std::size_t file = 0;
  };
  class Dealer;

  Dict<Weight> weights_;
  std::vector<Numbers> shared_;
  std::vector<std::uint64_t> file_bytes_;
  Dict<std::string> files_;
  std::uint64_t total_bytes_ = 0;
};

/// `place` has the offsets and then the sizes.
Box box_at(at::IntArrayRef place);
bool is_cut_by_rows(const PlannedWeight& weight);

}  // namespace optstate::detail
