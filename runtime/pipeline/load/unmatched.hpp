#pragma once

#include <string>
#include <vector>

#include "pipeline/load/staging.hpp"

namespace optstate::detail {

/// Applies the missing and unexpected policies to names under `parent`. A refusal pairs each
/// missing name with the saved one that it resembles; with `suggest`, it also hints at a rename.
void report_unmatched(const std::vector<std::string>& missing,
                      const std::vector<std::string>& unexpected, const Path& parent,
                      const std::string& target, bool suggest, Load& load);

/// The same for a checkpoint's entries.
void report_unmatched_entries(const std::vector<const Member*>& members,
                              std::vector<std::string> unexpected, Load& load);

/// The saved tensor, cast if it differs and the options allow that. Throws Error if they do not.
Value in_live_dtype(const Value& saved, at::ScalarType wanted, const Path& path, Load& load);

}  // namespace optstate::detail
