#pragma once

#include <functional>

#include "formats/labels.hpp"
#include "sharding/collective.hpp"
#include "sharding/share.hpp"
#include "storage/location.hpp"
#include "storage/workers.hpp"

namespace optstate::detail {

/// Their failure is the save's. Any may be empty.
struct SaveHooks {
  /// With ranks, on rank 0 alone: before anything is written, and once the checkpoint is durable.
  std::function<void()> starting{};
  std::function<void()> committed{};

  /// For ranks that share no directory, on each of them. The first runs once all files are written,
  /// and the second takes the place of the save's last round.
  std::function<void(Collective&, const std::string& id)> spread{};
  std::function<void(Collective&)> finished{};
};

struct ShardedTarget {
  Location directory;
  bool allow_replica_drift;
  Labels labels;
  SaveHooks hooks;
  /// Set for a DCP directory: the keys of those entries that do not lie under their names.
  std::optional<Dict<std::string>> dcp_keys{};
};

inline constexpr const char* kDriftHint =
    "declare it on the Ranks if it is a shard, or name each rank's own apart; for replicas that "
    "have drifted, allow_replica_drift saves the first";

/// Writes this rank's part of a checkpoint; call it inside `collective.guard()`.
void save_sharded(const ShardedTarget& target, const Share& share, Collective& collective,
                  const WorkOptions& work);

}  // namespace optstate::detail
