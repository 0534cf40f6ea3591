// The load of an object that takes its state as one tree: a scheduler, a loader, a generator, a
// dict.
#pragma once

#include <optional>

#include "pipeline/load/staging.hpp"

namespace optstate::detail {

struct StatePlan {
  /// Its state now, whose keys and devices the saved state must follow. Nothing if reading that
  /// would change the object.
  std::optional<Value> live{};
  bool takes_new_keys = false;
  /// Of an object whose attributes are the state, and which torch.save() therefore pickles whole.
  std::string class_name{};
  /// Whether it only holds its tensors, so that a new one replaces the old.
  bool replaces_tensors = false;
  /// Of those, the ones whose memory a tensor from elsewhere shares.
  std::vector<at::Tensor> shared{};
  /// Those of its shards that are its own memory, and no copies made for its state.
  std::vector<at::Tensor> kept{};
  /// Those of its tensors that belong to a module that it holds, and to an optimizer that it holds.
  std::vector<at::Tensor> weights{};
  std::vector<at::Tensor> optimizer_state{};
  /// Those of its tensors that nothing else refers to, nor to their memory.
  std::vector<at::Tensor> unshared{};
};

/// Whether a report lists a change of this value.
bool is_short(const Value& value);

/// Returns the state to give the object, read if the load wants data.
Value plan_state(Value saved, const StatePlan& plan, Load& load);

}  // namespace optstate::detail
