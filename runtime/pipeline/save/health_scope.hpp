// Which of a run's tensors its health depends on: trained parameters, and optimizers' state.
#pragma once

#include "device/health.hpp"
#include "pipeline/run.hpp"

namespace optstate::detail {

/// It knows them by their places, so it also finds their copies.
class HealthScope {
 public:
  /// The document is what the run has just captured. Only a Checkpoint has a health.
  HealthScope(const Document& document, const Run& run);

  WatchedTensors tensors_in(const Document& document) const;
  bool operator==(const HealthScope&) const = default;

 private:
  std::vector<std::string> optimizers_;
  /// For each module, whether each item of its map is trained.
  std::map<std::string, std::vector<bool>> modules_;
  std::map<std::string, std::vector<bool>> trees_;  // The same for the tensors of other entries.
};

/// What a save of this run would find, at the cost of a pass of its own.
NonFinite non_finite_in(Run run);

}  // namespace optstate::detail
