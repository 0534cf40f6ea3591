#pragma once

#include <string>

#include "optstate/keyed.hpp"

namespace optstate {

/// Several optimizers that step together and load all or nothing, such as Muon for the matrices
/// and AdamW for the rest. Not thread-safe.
class Combined {
 public:
  /// Takes over the handle. Throws Error if the prefix is empty or taken, or if a parameter
  /// already belongs to another part.
  Combined& add(std::string prefix, Keyed optimizer);

  /// Throws Error for an unknown prefix. The reference lasts until the next add().
  Keyed& at(const std::string& prefix) { return parts_.at(prefix); }
  const Dict<Keyed>& parts() const { return parts_; }

  /// Calls the closure once, then steps each part in order. A part that must call the closure
  /// itself, as LBFGS does, is stepped through at().
  at::Tensor step(const torch::optim::Optimizer::LossClosure& closure = nullptr);
  void zero_grad(bool set_to_none = true);

  /// Each part's state is under its prefix.
  Dict<StateDict> state_dict() const;
  LoadReport load_state_dict(Dict<StateDict> states, const LoadOptions& options = {});

 private:
  friend struct detail::Access;

  Dict<Keyed> parts_;
  detail::Lifetime lifetime_;
};

}  // namespace optstate
