// The mean of several checkpoints' weights, worked out a chunk at a time as a writer asks for it.
#pragma once

#include <string>
#include <vector>

#include "optstate/value.hpp"

namespace optstate::detail {

struct WeightsOf {
  /// For messages.
  std::string checkpoint;
  Map weights;
};

/// Throws an Error that lists the names, shapes and dtypes that differ. The result borrows the
/// inputs. Reading it verifies them, and throws for damage, for a NaN, and for an infinity that not
/// all have.
///
/// Floats of 16 bits or more are summed in a wider type and rounded once. Other tensors, such as
/// masks and quantized weights, have no mean, so reading one throws unless the inputs agree on it.
/// A counter, which is an integer tensor of one element, and what is no tensor are the last
/// input's; `taken_from_last` gets the names of those that differ.
Map average_of(const std::vector<WeightsOf>& inputs, std::vector<std::string>& taken_from_last);

}  // namespace optstate::detail
