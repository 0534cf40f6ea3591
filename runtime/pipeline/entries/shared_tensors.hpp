// Tensors in a dict that are really a model's: replacing one would leave the model as it was.
#pragma once

#include "pipeline/entries/state.hpp"

namespace optstate::detail {

inline constexpr const char* kCloneCure = "; if it is no model's tensor, keep a clone() of it";

/// For a part of another tensor. It may as well be a batch of a dataset, which must not be written
/// to. Throws Error unless it has the saved values already.
void require_unchanged(const Value& saved, const at::Tensor& live, Load& load);

/// Has the load fill each such tensor of the plan's live state, and puts it into `saved`.
void fill_shared_tensors(Value& saved, const StatePlan& plan, Load& load);

/// Adds a problem for each object in `live` that holds a trainable parameter, as a scheduler holds
/// its optimizer. A load could only build a copy of that.
void require_no_copied_parameters(const Value& live, Load& load);

}  // namespace optstate::detail
