// Checks one table's values under PyTorch's keys, and puts them in a record, with defaults filled
// in, earlier names resolved and numbers in their declared types.
#pragma once

#include "optstate/error.hpp"
#include "schema/cases.hpp"
#include "state/cells.hpp"
#include "state/walk.hpp"

namespace optstate::detail {

struct Leniency {
  bool allow_casts = false;
  /// None may stand for a conditional field that the optimizer's next step will create.
  bool allow_pending = false;
  /// Only types are checked: no condition, check, length, shape or dtype.
  bool types_only = false;
  /// Each field that a default fills gets a note.
  bool notes_defaults = false;
  bool drops_deprecated = false;
  /// Gives a tensor's data, for a `backfill` that computes with it.
  const TensorReplacer* read = nullptr;
};

struct Findings {
  Problems problems;
  Problems notes;  // Worth reporting, but no reason to refuse.
  /// Tensors whose elements are still to be checked, by whoever reads them.
  std::vector<RuledTensor> ruled;
};

/// `out` must be empty. `param`, if defined, is the live parameter; a `backfill` field is created
/// only then.
void conform(const TableRules& table, const Cells& wire, Case& in, const at::Tensor& param,
             const Trail& trail, const Leniency& leniency, Findings& findings, Record& out);

}  // namespace optstate::detail
