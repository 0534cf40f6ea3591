#pragma once

#include <functional>
#include <vector>

#include "optstate/value.hpp"

namespace optstate::detail {

struct Filling {
  at::Tensor live;
  Value source;
};

/// Throws Error if some of the live tensors overlap, so that one would not end up with its own
/// source's values. `fetch` is called only for those whose spans meet.
void require_all_can_hold(std::vector<Filling> fillings,
                          const std::function<at::Tensor(const Value&)>& fetch);

}  // namespace optstate::detail
