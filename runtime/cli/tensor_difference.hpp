#pragma once

#include <functional>
#include <optional>
#include <string>

#include "optstate/path.hpp"
#include "optstate/value.hpp"

namespace optstate::cli {

struct TensorDifference {
  bool is_numeric = true;
  std::int64_t elements = 0;
  /// As numbers, where a NaN equals a NaN.
  std::int64_t differing = 0;
  double largest = 0;

  std::string text() const;
};

/// Of two dense tensors with one dtype and shape, a slice at a time. Nothing if their bits are
/// equal. `advance` gets each slice's bytes. An Error from reading them gets the `path`.
std::optional<TensorDifference> tensor_difference(
    const Value& a, const Value& b, const Path& path,
    const std::function<void(std::uint64_t)>& advance);

}  // namespace optstate::cli
