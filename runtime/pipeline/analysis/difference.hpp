// How the tensors of two checkpoints differ, at the speed of reading them.
#pragma once

#include <string>
#include <vector>

#include "optstate/path.hpp"
#include "optstate/value.hpp"
#include "storage/workers.hpp"

namespace optstate::detail {

/// Two strided tensors with one dtype and shape.
struct TensorPair {
  Value first;
  Value second;
  /// For an Error from reading them.
  Path path;
};

struct TensorDifference {
  bool has_other_bits = false;
  bool is_numeric = true;
  std::int64_t elements = 0;
  /// As numbers, where a NaN equals a NaN.
  std::int64_t differing = 0;
  /// Those among them that are NaN or infinite on either side. `largest` is of the others.
  std::int64_t non_finite = 0;
  double largest = 0;

  std::string text() const;
};

/// One for each pair. It holds a chunk of each side for each thread. Verifies nothing; see
/// CheckedReads.
std::vector<TensorDifference> differences_of(const std::vector<TensorPair>& pairs,
                                             const WorkOptions& work);

}  // namespace optstate::detail
