#pragma once

#include <string>
#include <vector>

#include "optstate/schema.hpp"

namespace optstate::detail {

/// The schema of `kind` if there is one. Otherwise one that takes any state, and so leaves only
/// names and parameter shapes to check. Flat keys need its `option_keys`.
const Schema* schema_or_open(const std::string& kind,
                             const std::vector<std::string>& option_keys = {});

}  // namespace optstate::detail
