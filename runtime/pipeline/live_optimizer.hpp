// An optimizer as saves and loads see it, whatever class or language it comes from.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "formats/sharded/index.hpp"
#include "schema/cases.hpp"

namespace optstate::detail {

/// It borrows the names, and is valid until the optimizer changes.
struct LiveOptimizer {
  explicit LiveOptimizer(const Schema& layout) : schema(&layout), global(rules().global.blank()) {}

  struct Param {
    std::span<const std::string> names;  // More than one if it is tied.
    at::Tensor tensor;
    std::size_t group;  // The first that lists it.
  };
  struct Group {
    std::vector<std::size_t> members;  // Positions in `params`.
    Record options;
  };

  const SchemaRules& rules() const { return rules_of(*schema); }
  /// Zero if no rule reads them.
  Totals totals() const;
  /// Under the options as they are now.
  std::unique_ptr<Cases> cases() const;

  const Schema* schema;
  std::vector<Param> params;
  std::vector<Group> groups;
  /// Names of tensors that have state but are in no group.
  std::vector<std::string> ungrouped;
  Record global;
  bool creates_missing_fields = false;
  /// Whether `fused` and `capturable` mean what they do in torch.optim.
  bool follows_kernel_options = false;
  /// Whether a load may fill the tensors of its present state.
  bool lends_tensors = true;
  /// Fills an empty record, unless the parameter, which has this position, has no state.
  std::function<void(const at::Tensor& param, std::size_t position, Record& out)> read_state;
};

Split split_of(const Schema& schema);
NamedTensors named_params(const LiveOptimizer& live);

/// Gives the row the parameter's shape, dtype and other names.
void describe_row(const LiveOptimizer::Param& param, StateTable& state, std::size_t row);

/// Whatever is saved must load again, so it passes the same rules first. Throws Error. The
/// state gets the schema, and the rules on its values.
void require_loadable(StateTable& state, const LiveOptimizer& live);

}  // namespace optstate::detail
