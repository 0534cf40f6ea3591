// What a load adds when it has ranks or a sharded source: each rank's own view of every entry.
#pragma once

#include <deque>
#include <filesystem>
#include <optional>

#include "formats/registry.hpp"
#include "optstate/report.hpp"
#include "pipeline/load/pairing.hpp"
#include "pipeline/run.hpp"
#include "sharding/collective.hpp"
#include "sharding/saved_entry.hpp"

namespace optstate::detail {

class DistributedLoad {
 public:
  DistributedLoad(const std::filesystem::path& path, const LoadOptions& options)
      : options_(options), collective_(options.ranks, {"load", path.filename()}) {}

  Collective& collective() { return collective_; }

  /// The part that `options.key` selects. A sharded checkpoint's entries are only stand-ins.
  Document select_sharded(const Opened& opened);
  /// `is_united` says that the file has all ranks' keys in one tree, as a DCP checkpoint does.
  void note_unsharded(const Document& document, bool is_united);

  /// Collective. Replaces each saved entry by this rank's view, with the renames applied, and
  /// removes from `unexpected` the entries that another rank takes. Throws Error.
  std::vector<LoadReport::Renamed> localize(std::vector<Pairing>& pairings,
                                            std::vector<std::string>& unexpected, const Run& run);

  /// Collective. What any rank found, which `check` may refuse for all.
  Tried merged(const Tried& own, const std::function<void(const Tried&)>& check);
  int saved_rank_count() const { return static_cast<int>(source_->index().checksums.size()); }
  /// After localize(): whether their number or their mesh differs from the save's.
  bool are_other_ranks() const { return !other_ranks_.empty(); }

 private:
  std::string change_of_ranks(const Mesh& live) const;
  SavedEntry saved_entry(Pairing& pairing, const Run& run);

  const LoadOptions& options_;
  Collective collective_;
  std::optional<ShardedSource> source_;
  bool is_united_ = false;
  std::string other_ranks_;
  std::string identity_;  // Equal on all ranks if they opened the same checkpoint.
};

}  // namespace optstate::detail
