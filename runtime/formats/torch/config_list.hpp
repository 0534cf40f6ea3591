#pragma once

#include <optional>

#include "optstate/value.hpp"

namespace optstate::detail {

/// The items of an OmegaConf list or tuple, which Hydra hands to an optimizer as its `betas`.
/// Nothing for another object, or if only OmegaConf could work out an item.
std::optional<Value> config_list(const Object& object);

}  // namespace optstate::detail
