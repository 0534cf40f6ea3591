#pragma once

#include <memory>

#include "optstate/checkpoint.hpp"
#include "pipeline/participant.hpp"

namespace optstate::detail {

/// For any entry that is no module and no optimizer.
std::shared_ptr<Participant> value_participant(ValueEntry entry);

}  // namespace optstate::detail
