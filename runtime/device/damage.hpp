#pragma once

#include <string>
#include <utility>
#include <vector>

#include "device/chunk_reader.hpp"
#include "optstate/error.hpp"
#include "state/document.hpp"

namespace optstate::detail {

using LabelledEntries = std::vector<std::pair<std::string, const Entry*>>;

/// One problem for each damaged block, at the path of the first tensor in it.
Problems name_damage(const std::vector<Damage>& damage, const LabelledEntries& sources);

}  // namespace optstate::detail
