// The one validation driver: saves, loads, validate(), snapshots and the command line all use it.
#pragma once

#include <functional>
#include <unordered_map>

#include "schema/conform.hpp"
#include "schema/precedent.hpp"
#include "state/state_table.hpp"

namespace optstate::detail {

/// Throws Error if the case's parameter fails the schema's `check`.
void require_fit_param(const SchemaRules& rules, Case& in);

/// Checks one optimizer: its optimizer-wide state, then each group, then each parameter.
class Validator {
 public:
  /// Rules of optimizer-wide state see `first_options`, which is null where there is no group.
  Validator(const Schema& schema, const Map& global, const Map* first_options,
            const Leniency& leniency, Findings& findings);

  /// A group's options as they would be checked, with no effect on the parameters' rules.
  Record options(const Map& wire, std::size_t group, const Leniency& leniency);
  void add_group(const Map& wire);

  struct Param {
    const std::string& name;
    std::size_t position;
    std::size_t group;  // Past the last if it has none, which leaves its conditions unknown.
    std::optional<TensorInfo> info{};
    const at::Tensor* live = nullptr;  // If set, a `backfill` field is created.
    bool is_named = true;              // Or else `name` is only a number.
  };
  /// The result lasts until the next call, and the caller may use up its values. It is empty for a
  /// parameter with no state.
  Record& state(const Param& param, const Cells& wire);

  /// Runs the schema's C++ predicate, if it has one. The tensors must hold their data.
  void run_predicate(const std::string& name, const at::Tensor& param, const Record& options,
                     const Record& state, Problems& problems) const;

  Cases cases;

 private:
  const SchemaRules& rules_;
  Leniency leniency_;
  Findings& findings_;
  Record state_;
  std::unordered_map<const Case*, Precedent> precedents_;
};

/// The live parameter of a row, or null.
using ParamOfRow = std::function<const at::Tensor*(std::size_t row)>;

/// All that breaks the schema's rules. Shapes and dtypes are checked against the table's own. With
/// `param_of`, the predicate runs too, if there is no other problem.
Findings validate_table(const StateTable& state, const Schema& schema, const Leniency& leniency,
                        const ParamOfRow& param_of = {});

/// PyTorch has no place for optimizer-wide state, so many optimizers keep it in their groups. This
/// is `state.global` with the declared fields that only the groups have. Groups that disagree about
/// one are a problem, and each is noted.
Map global_of(const StateTable& state, const SchemaRules& rules, Findings& findings);

/// As optstate::validate().
Problems validate_over(StateTable state, const Schema& schema,
                       const NamedTensors& named_parameters);

}  // namespace optstate::detail
