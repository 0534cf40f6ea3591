#pragma once

#include <memory>

#include "optstate/checkpoint.hpp"
#include "pipeline/participant.hpp"

namespace optstate::detail {

std::shared_ptr<Participant> script_participant(const Reach<torch::jit::Module>& module);

}  // namespace optstate::detail
