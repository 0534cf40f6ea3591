#pragma once

#include "pipeline/run.hpp"

namespace optstate::detail {

/// libtorch's default generators, for the CPU and for each device that those members are on.
FrontEnd libtorch_front_end(const std::vector<Member>& members);

}  // namespace optstate::detail
