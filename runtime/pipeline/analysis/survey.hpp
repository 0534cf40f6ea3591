// The statistics of each tensor in a checkpoint.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "pipeline/analysis/statistics.hpp"
#include "state/document.hpp"
#include "storage/workers.hpp"

namespace optstate::detail {

/// The field of a tensor that is not an optimizer's state for some parameter.
inline constexpr const char* kValueField = "value";

/// Whether `path` is `start`, or goes on from it with a whole segment. An empty start fits all.
bool starts_with_segments(const std::string& path, const std::string& start);

/// Where a tensor lies. The texts are safe to print.
struct TensorPlace {
  std::string entry;
  /// The parameter, or else the path inside the entry.
  std::string name;
  std::string field;

  /// As `model.fc.weight`, or `optimizer.fc.weight.exp_avg`.
  std::string path() const;
  auto operator<=>(const TensorPlace&) const = default;
};

struct Surveyed {
  TensorPlace place;
  Statistics statistics;
  /// Whether an earlier one in this entry and field is the same tensor.
  bool is_tied = false;
  /// Or complex.
  bool is_floating = false;
};

using Wanted = std::function<bool(const TensorPlace&, bool is_floating)>;

/// Reads and verifies each wanted numeric tensor once, a chunk at a time. `optimizers` are those of
/// the document, by their dotted keys. Throws Error for damage.
std::vector<Surveyed> survey(const Document& document, const Dict<StateTable>& optimizers,
                             const WorkOptions& work, const Wanted& wanted = {});

/// One for each entry and field, over all its tensors. Its name is `*` or empty. Counters and
/// masks beside floating-point tensors are left out, since they would swamp the norm.
std::vector<Surveyed> totals_by_field(const std::vector<Surveyed>& tensors);

}  // namespace optstate::detail
