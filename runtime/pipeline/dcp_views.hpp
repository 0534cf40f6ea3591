#pragma once

#include "formats/registry.hpp"
#include "pipeline/run.hpp"

namespace optstate::detail {

/// A directory that ranks wrote, as the sharded checkpoint that it also is, if the run has the
/// entries that saved it. Else `opened`, with a warning if that loses values of some ranks.
Opened in_best_view(Opened opened, const Run& run, const LoadOptions& options);

}  // namespace optstate::detail
