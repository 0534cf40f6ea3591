#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "optstate/value.hpp"

namespace optstate {

struct ParamGroup {
  std::vector<std::string> params{};
  /// Under PyTorch's keys: `lr`, `betas`, and any that a scheduler or a user added.
  Map options{};
};

struct ParamState {
  /// Under PyTorch's keys. Empty until the parameter has had a gradient.
  Map state{};
  /// A tied parameter's other names.
  std::vector<std::string> aliases{};
  /// The parameter's own shape and dtype, where the source knew them.
  std::optional<std::vector<std::int64_t>> shape{};
  std::optional<at::ScalarType> dtype{};
};

/// An optimizer's state by parameter name. Every file format reads and writes this.
struct StateDict {
  std::string kind{};        ///< As in "adamw". Empty if the source did not say.
  std::int64_t version = 0;  ///< Of the schema. Zero if the source did not say.
  Dict<ParamState> params{};
  /// Empty if saved without groups; a load then keeps the live options.
  std::vector<ParamGroup> groups{};
  /// Optimizer-wide values.
  Map global{};
  /// False if the source gave options for each parameter but not which ones form a group.
  bool has_membership = true;
  /// False if the source gave no names; `params` is then keyed by PyTorch's ids, in decimal.
  bool has_names = true;
};

}  // namespace optstate
