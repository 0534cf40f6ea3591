#pragma once

#include <optional>

#include "device/health.hpp"

namespace optstate::detail {

struct FilePlan;

/// What the header of a checkpoint in optstate's own format says of the run.
struct Labels {
  std::optional<double> score{};
  NonFinite non_finite = 0;
  /// For a save: what these hold is added to `non_finite`.
  WatchedTensors watched{};
  bool is_compressed = false;
  /// For a save that has its plan already: this stands for the document and `watched`, and is used
  /// up.
  std::shared_ptr<FilePlan> plan{};
};

}  // namespace optstate::detail
