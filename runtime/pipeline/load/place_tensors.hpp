#pragma once

#include "pipeline/load/staging.hpp"
#include "schema/rules.hpp"

namespace optstate::detail {

/// The parameter whose state is placed. There is none outside per-parameter state.
struct Owner {
  at::Tensor live{};
  const StateTable::Layout* saved = nullptr;
  /// Its group is `fused` or `capturable`, so the kernels want even step counts on its device.
  bool holds_scalars = false;
  /// The entry itself copies the state into the tensors that it has on the device.
  bool fills_itself = false;
};

/// Replaces each of the record's tensors with the one that will hold it. `live` is what the record
/// replaces.
void place_tensors(const TableRules& table, Record& record, const Record& live, const Owner& param,
                   const Trail& trail, Load& load);

}  // namespace optstate::detail
