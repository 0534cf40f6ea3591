// Carrying a parameter's state along when the parameter changes its size.
#pragma once

#include <functional>

#include "schema/validate.hpp"

namespace optstate::detail {

inline constexpr std::int64_t kFollowsNoDim = -1;

struct Resizing {
  const Schema& schema;
  const Map& global;
  const Map& options;
  const std::string& name;
  at::IntArrayRef old_shape;
  /// Of the same rank.
  const at::Tensor& new_param;
  /// The dimensions whose size or order changes.
  at::IntArrayRef dims;
};

/// A state tensor that follows a changed dimension.
struct Follower {
  Value tensor;
  /// For each of its dimensions, the parameter's changed one that it follows, or kFollowsNoDim.
  c10::DimVector dims;
  /// A number, the new parameter, or None where only the whole tensor can be made.
  Value fill;

  /// For fresh elements. Throws Error if there is nothing to fill them with.
  const Value& fresh() const;
  /// Uninitialized, with its new shape. It is laid out like `param` if it has that shape.
  at::Tensor allocate(const at::Tensor& param, at::Device device) const;
};

/// `state`, under PyTorch's keys, with each follower replaced by what `move` makes of it. Throws
/// Error, before any call of `move`, with each field that cannot follow.
Map carried_state(Map state, const Resizing& change,
                  const std::function<at::Tensor(const Follower&)>& move);

/// For replace(): row i of the new parameter along `dim` takes row `sources[i]` of the old, or is
/// fresh for -1. The result has passed the schema's rules. Throws Error.
Map gathered_state(Map state, const Schema& schema, const Map& global, const Map& options,
                   const std::string& name, const at::Tensor& old_param,
                   const at::Tensor& new_param, const at::Tensor& sources, std::int64_t dim);

}  // namespace optstate::detail
