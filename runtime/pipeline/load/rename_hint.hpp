#pragma once

#include <string>
#include <vector>

#include "optstate/options.hpp"
#include "optstate/report.hpp"
#include "pipeline/run.hpp"
#include "state/document.hpp"

namespace optstate::detail {

/// How the names of one optimizer or module matched, after the load's renames.
struct NameMatch {
  std::string label;
  const Entry* saved;
  std::vector<std::string> missing;
  std::vector<std::string> unexpected;
};

/// Renames to use in place of the load's own, under which every entry's names would match. Empty if
/// none were found.
std::string rename_hint(const std::vector<NameMatch>& matches, const LoadOptions& options,
                        const LoadReport& report, Language language);

}  // namespace optstate::detail
