// What belongs to a run and is saved without being asked for.
#pragma once

#include "pipeline/run.hpp"

namespace optstate::detail {

/// Members for the global generators, and for each optimizer's gradients and for the tensors that
/// only it holds. There are none unless an optimizer takes part. They are described already, and
/// `owner` gets their participants.
std::vector<Member> implicit_members(const Run& run,
                                     std::vector<std::shared_ptr<Participant>>& owner);

}  // namespace optstate::detail
