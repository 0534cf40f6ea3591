#pragma once

#include <vector>

#include "optstate/error.hpp"
#include "pipeline/participant.hpp"

namespace optstate::detail {

/// Where entries contradict each other: an optimizer holds a parameter that its module has
/// replaced.
Problems contradictions_among(const std::vector<Member>& members);

}  // namespace optstate::detail
