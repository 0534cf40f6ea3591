#pragma once

#include <span>

#include "pipeline/live_optimizer.hpp"
#include "pipeline/load/staging.hpp"

namespace optstate::detail {

/// A live group's options after the load: its own and those of `sources`, the saved
/// groups', combined by the option policies. Changes go into the report.
Record merge_options(const TableRules& table, const Record& live,
                     std::span<const Record* const> sources, const Trail& trail, Load& load);

/// Treats the `setting` fields of `saved`, the optimizer-wide state, as options. One that it lacks
/// stays as it is, since PyTorch's own files have none.
void merge_settings(Map& saved, const LiveOptimizer& live, Load& load);

/// A default may stand only for an option that older versions lacked. For any other that is absent
/// from `saved`, `record` gets the live value, and the load a missing name.
void refuse_defaults(const SchemaRules& rules, const Map& saved, const Record& live, Record& record,
                     const Trail& trail, Load& load);

}  // namespace optstate::detail
