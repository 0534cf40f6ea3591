// State that is not laid out as Python usually has it: libtorch's archives, and flat keys.
#pragma once

#include "optstate/named_tensors.hpp"
#include "optstate/schema.hpp"
#include "state/state_table.hpp"

namespace optstate::detail {

/// What torch::save(optimizer) writes.
bool is_libtorch_archive(const Map& root);
/// With a schema, keys may also be its fields' names, and an option that it lacks is an error:
/// a hand-written serialize() may call `lr` anything, and a default must not take its place.
StateTable from_libtorch_archive(const Map& root, const Schema* schema);

/// Gives the tensors of the children that torch::save(module) nests their dotted names. A dict that
/// is the module's own state stays.
void name_nested_tensors(Value& saved, const std::function<NamedTensors()>& live);

/// Whether the keys include those of a flattened optimizer, under any one prefix.
bool has_flat_optimizer(const Map& keys);
/// With no schema, each known one is tried.
StateTable from_flat_keys(const Map& keys, const Schema* schema);
/// The flat keys of optimizers of several kinds, as torchtitan has them in one dict, by kind.
Dict<Map> flat_keys_by_kind(const Map& keys);

}  // namespace optstate::detail
