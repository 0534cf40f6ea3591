// What a load checks about the run as a whole, once each entry has been planned.
#pragma once

#include "pipeline/load/staging.hpp"

namespace optstate::detail {

/// Adds a problem for each optimizer whose scheduler is in no entry, and would start again.
void require_schedulers(Load& load);

/// Adds a problem for each entry that keeps tensors by position, if a module has its tensors in
/// another order than it was saved with.
void require_same_positions(Load& load);

/// Makes every check that needs no file, by a dry run of the run's own state. Collective. `run`
/// has begun.
void check_without_file(Run run, LoadOptions options);

}  // namespace optstate::detail
