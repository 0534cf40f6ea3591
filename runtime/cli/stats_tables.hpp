// What `inspect --stats` adds.
#pragma once

#include "cli/json.hpp"
#include "pipeline/analysis/survey.hpp"

namespace optstate::cli {

/// Both put the tensors that stand out first: those that are not finite, and then by how far their
/// root mean square lies above their field's median.
void print_stats(const std::vector<detail::Surveyed>& tensors);
Json stats_as_json(const std::vector<detail::Surveyed>& tensors);

}  // namespace optstate::cli
