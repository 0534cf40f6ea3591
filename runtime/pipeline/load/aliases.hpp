// Tensors in C++ values that other code shares, as a struct may hold a frozen network's. Replacing
// such a handle would leave that network as it was.
#pragma once

#include <unordered_map>

#include "pipeline/load/staging.hpp"

namespace optstate::detail {

class Aliases {
 public:
  /// `states` has just been captured from all the values that load, and is the only copy.
  explicit Aliases(const Value& states);

  /// Whether `live` must keep its memory. Throws Error where neither answer is safe.
  bool must_fill(const at::Tensor& live, const Value& saved, Load& load);

 private:
  enum class Shared : std::uint8_t { handle, memory };

  std::unordered_map<const void*, Shared> shared_;  // By tensor.
  std::unordered_map<const void*, Value> sources_;  // By the first element that they fill.
};

}  // namespace optstate::detail
