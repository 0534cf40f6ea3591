// What a DCP directory's metadata says.
#pragma once

#include "formats/dcp/dcp_storage.hpp"
#include "state/box.hpp"
#include "state/tensor_info.hpp"

namespace optstate::detail {

struct DcpLeaf {
  std::optional<at::ScalarType> dtype;  // Nothing for anything but a tensor.
  Dims shape;
  Dict<Box> chunks;
  Dict<DcpItem> items;  // By the text of their offsets.
  std::vector<Key> path;
};

struct DcpMetadata {
  /// Takes one rank's file, or the only one. Throws Error if it is damaged or malformed.
  void add(const Input& file);

  Dict<DcpLeaf> leaves;
  std::uint64_t bytes = 0;

  // Only optstate writes the rest.
  Dict<bool> integer_keys;  // By the step_text() of all their steps.
  Dict<c10::DimVector> strides;
  std::vector<std::pair<std::vector<Key>, Value>> dicts;  // Each without its items.
  bool knows_dicts = false;
};

/// Such that no two paths give the same text.
std::string step_text(const Key& step);

}  // namespace optstate::detail
