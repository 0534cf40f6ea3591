// The gradients that an optimizer has yet to use, as those of an unfinished accumulation are.
#pragma once

#include <memory>

#include "pipeline/run.hpp"

namespace optstate::detail {

/// Notes in the parameter's gradient that a step has used it. Any later change undoes that.
void mark_gradient_as_used(const at::Tensor& param);

/// Saves them. A load restores them, and drops all others of that optimizer's parameters.
std::shared_ptr<Participant> gradients_of(const Member& optimizer, const FrontEnd& front_end);

}  // namespace optstate::detail
