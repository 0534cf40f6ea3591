// A parameter's state for one box, out of its state for others.
#pragma once

#include <span>

#include "optstate/schema.hpp"
#include "state/box.hpp"

namespace optstate::detail {

struct ShardState {
  Box box;
  ParamState state;
};

/// `shards` are those that touch `target`, or any one if none does. A tensor follows the dimensions
/// that its shape rule takes from the parameter; without a rule it must have the shard's shape.
/// Throws Error, with the field's path, where the result would not be the state of that box.
ParamState reshard(std::span<const ShardState> shards, const Box& target, const Schema* schema);

}  // namespace optstate::detail
