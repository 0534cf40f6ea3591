// An optimizer's parameters take their names from the run's modules.
#pragma once

#include "pipeline/participant.hpp"

namespace optstate::detail {

/// For each of the optimizer's `to_name`: the names that it is to have.
///
/// If one module holds all the parameters that any holds, they get the names of its
/// named_parameters(). Otherwise each name starts with its module's entry. A parameter that no
/// module holds is numbered, and gets no name if there is no module. A name that the optimizer has
/// already stays, but for a wrapper's segments.
std::vector<std::vector<std::string>> names_from_modules(const Member& optimizer,
                                                         const std::vector<Member>& members);

/// Whether it is such a number.
bool is_positional_name(const std::string& name);

}  // namespace optstate::detail
