// Creates state from a schema's rules, with no step.
#pragma once

#include <optional>

#include "schema/cases.hpp"
#include "state/walk.hpp"

namespace optstate::detail {

/// Where a new tensor belongs. `param` is undefined outside per-parameter state.
at::Device device_for(Placement placement, const at::Tensor& param);
/// Nothing keeps the order of dimensions that the tensor was saved in.
std::optional<c10::DimVector> strides_for(Placement placement, at::IntArrayRef shape,
                                          const at::Tensor& param);

/// Nothing where the rules leave it open: a wildcard shape or dtype, or a foreign object.
std::optional<Value> initial_value(const FieldRules& field, const Question& question,
                                   const at::Tensor& param);

/// The same, beside fields whose tensors may still be in a file. Nothing if it needs their data and
/// `read` is null, or if it reads a field that is in doubt.
std::optional<Value> backfilled(const FieldRules& field, Question question, const at::Tensor& param,
                                const TensorReplacer* read);

/// Adds each absent field that is due. Unless the record `is_new`, that is only one whose condition
/// has become true. Returns whether it added any. Throws Error, with the field's name.
bool complete(const TableRules& table, Record& record, Question question, const at::Tensor& param,
              bool is_new);

/// Gives each option that has an `init` that value, unless it was set to another than its struct
/// starts with. Returns whether it gave any.
bool initialize_options(const SchemaRules& rules, Record& options, const Record& global);

/// Whether an `init` in the table computes a tensor from the parameter.
bool copies_param(const TableRules& table);

}  // namespace optstate::detail
