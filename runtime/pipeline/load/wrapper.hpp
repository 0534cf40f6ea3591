#pragma once

#include "pipeline/load/staging.hpp"

namespace optstate::detail {

using StageTable = std::function<void(StateTable& saved)>;

/// Splits a wrapper's state, and has each part staged under its own schema. The report lists each
/// parameter once.
void stage_wrapper(StateTable& saved, const Schema& wrapper, const Schema& inner, Load& load,
                   const StageTable& stage_inner, const StageTable& stage_own);

}  // namespace optstate::detail
