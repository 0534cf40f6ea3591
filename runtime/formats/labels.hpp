#pragma once

#include <optional>

#include "device/health.hpp"

namespace optstate::detail {

/// What the header of a checkpoint in optstate's own format says of the run.
struct Labels {
  std::optional<double> score{};
  NonFinite non_finite = 0;
  /// For a save: what these hold is added to `non_finite`.
  WatchedTensors watched{};
};

}  // namespace optstate::detail
