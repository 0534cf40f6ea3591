// A schema turns numbers into int64 and double. In Python, whether one is a tensor, and of which
// dtype, decides how a step rounds, so these give them back the forms that they were saved in.
#pragma once

#include "pipeline/live_optimizer.hpp"
#include "pipeline/load/staging.hpp"

namespace optstate::detail {

/// Those of a group's options that decide where its numbers live.
struct KernelOptions {
  explicit KernelOptions(const Map& options);

  bool is_fused;
  bool is_capturable;
};

/// For a parameter's state under PyTorch's keys. `live` may be null.
void restore_scalars(const TableRules& table, Map& wire, const Cells& saved, const Map* live,
                     const LiveOptimizer::Param& param, KernelOptions kernels, Load& load);

/// For a group's options. A live tensor stays one, since a captured graph may need it.
void restore_forms(Map& options, const Map& saved, const Map& live, std::size_t group, Load& load);

}  // namespace optstate::detail
