// Saving and loading an optimizer that keeps its state in dicts, as torch.optim's classes do.
#pragma once

#include <deque>

#include "pipeline/live_optimizer.hpp"
#include "pipeline/load/staging.hpp"

namespace optstate::detail {

/// The optimizer's state now, and how its class loads.
struct OptimizerPlan {
  List options{};             // By group.
  std::vector<Map> states{};  // By parameter.
  Map wide{};
  /// What any file of its class has in its groups.
  std::vector<std::string> required_options{};
  /// Whether its own load_state_dict() gets the state, and so must not be given its live tensors.
  bool loads_itself = false;
  /// Runs its load pre-hooks. May be empty.
  std::function<void(StateTable&)> edit{};
  std::shared_ptr<const OptimizerPlan> inner{};  // Of a wrapper.
};

class DictOptimizer {
 public:
  explicit DictOptimizer(Schema schema);
  DictOptimizer(const DictOptimizer&) = delete;
  DictOptimizer& operator=(const DictOptimizer&) = delete;

  using ParamNames = c10::SmallVector<std::string, 1>;
  void add_param(ParamNames names, at::Tensor tensor);
  /// `members` are positions among the parameters.
  void add_group(std::vector<std::size_t> members);
  /// Returns the optimizer inside it, to be described likewise.
  DictOptimizer& add_inner(Schema schema, bool shares_state);
  const LiveOptimizer& live() const { return live_; }
  /// Adds what follows from those.
  void describe(Description& about) const;

  /// Completes its captured state, and checks that a load would take it. A wrapper's has the inner
  /// optimizer's state_dict() in its envelope, under kInnerKey.
  StateTable checked(StateTable state, const SaveOptions& options) const;
  /// Returns the options by group, the state or None by parameter, and the optimizer-wide state.
  /// For a wrapper, the same of the inner optimizer follows.
  Tuple plan(StateTable& saved, const OptimizerPlan& plan, Load& load);

 private:
  StateTable checked_alone(StateTable state, const SaveOptions& options) const;
  Tuple plan_alone(StateTable& saved, const OptimizerPlan& plan, Load& load);

  std::deque<ParamNames> names_;
  Schema schema_;
  LiveOptimizer live_;
  std::unique_ptr<DictOptimizer> inner_;
  bool shares_state_ = false;
};

}  // namespace optstate::detail
