// A tree of values as named leaves, which ranks save and load one by one, and an outline.
#pragma once

#include <functional>
#include <string>

#include "optstate/named_tensors.hpp"
#include "optstate/value.hpp"

namespace optstate::detail {

/// The tree's leaves by name. Its `subclass` carries the outline: the tree with a bool in the place
/// of each leaf, which says whether that is a tensor.
Map leaves_of(const Value& tree);
const Value& outline_in(const Object& subclass);
NamedTensors tensors_among(const Map& leaves);

/// The tree again. `leaf` gets each name, and whether it is a tensor's.
Value filled(const Value& outline, const std::function<Value(const std::string&, bool)>& leaf,
             const std::string& name = "");

/// Empty unless it is a container or an Object.
Map children_of(const Value& value);
/// Unless `like` is a Map, `children` must have the keys of its own.
Value with_children(const Value& like, Map children);
/// As in `model/fc.weight`. The root's name is empty. The key 3 and the key "3" give the same.
std::string name_of_child(const std::string& parent, const Key& key);

/// Adds the keys that `into` lacks, at any depth at which both are Maps.
void add_missing(Value& into, const Value& more);

}  // namespace optstate::detail
