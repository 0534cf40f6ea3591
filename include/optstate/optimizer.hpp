// A schema and an update rule make a complete torch::optim::Optimizer.
#pragma once

#include <ATen/core/grad_mode.h>

#include <memory>
#include <utility>
#include <vector>

#include "optstate/detail/typed_adapter.hpp"
#include "optstate/save_handle.hpp"

namespace optstate {

/// Derive from this and override update(). Schedulers, keyed(), save(), load() and torch::save
/// then work with no more code. Not thread-safe.
template <class S>
class Optimizer : public detail::SchemaOptimizer {
  static_assert(
      detail::GeneratedSchema<S>,
      "optstate: this is not a schema; name the table that has the 'optimizer' attribute");
  using Checked = std::conditional_t<detail::GeneratedSchema<S>, S, detail::NoSchema>;
  using Generated = detail::Compiled<Checked>;

 public:
  using Group = typename Checked::Group;
  using State = typename Checked::State;
  using Global = typename Checked::Global;

  struct ParamsAndOptions {
    std::vector<at::Tensor> params;
    Group options{};
  };

  /// The constructors throw Error for options that fail the schema's checks.
  explicit Optimizer(std::vector<at::Tensor> params, const Group& options = {})
      : Optimizer(std::vector<ParamsAndOptions>{{std::move(params), options}}, options) {}
  explicit Optimizer(const std::vector<ParamsAndOptions>& groups, const Group& defaults = {})
      : SchemaOptimizer(std::make_unique<detail::TypedOptions<Group>>(defaults)) {
    detail::Record global = initial_global(
        schema_of<S>(),
        detail::flattened<Checked>(groups.empty() ? defaults : groups.front().options));
    Generated::unflatten(global, global_);
    for (const ParamsAndOptions& group : groups) add_param_group(group.params, group.options);
  }

  /// Use this in place of libtorch's method, which would replace `options` with the defaults.
  void add_param_group(std::vector<at::Tensor> params, const Group& options) {
    add_group(std::move(params), std::make_unique<detail::TypedOptions<Group>>(options));
  }

  /// A group's options, which may be changed between steps.
  Group& options(std::size_t group = 0) {
    return detail::exactly<detail::TypedOptions<Group>>(param_groups_.at(group).options()).value;
  }

  /// Optimizer-wide state.
  Global& global() { return global_; }
  const Global& global() const { return global_; }

  /// Calls update() for each parameter that has a gradient.
  at::Tensor step(LossClosure closure = nullptr) override {
    at::Tensor loss = evaluate(closure);
    detail::finish_overlapped_copies();
    const at::NoGradGuard no_grad;
    end_sweep();
    for (std::size_t group = 0; group < param_groups_.size(); ++group) {
      const Group& shared = options(group);
      for (const at::Tensor& param : param_groups_[group].params()) {
        if (param.grad().defined()) update(param, shared, completed(param, group, shared));
      }
    }
    return loss;
  }

 protected:
  /// Updates `param` in place from `param.grad()`, with autograd turned off. Each field of `state`
  /// whose `when` holds has been created, unless it is `optional` or its shape has a wildcard.
  /// Override either this or step().
  virtual void update(const at::Tensor& /*param*/, const Group& /*group*/, State& /*state*/) {
    throw_no_update_rule();
  }

  /// For an overridden step(): a parameter's state, created or completed as for update().
  State& state_of(const at::Tensor& param, std::size_t group) {
    detail::finish_overlapped_copies();
    return completed(param, group, options(group));
  }

 private:
  State& completed(const at::Tensor& param, std::size_t group, const Group& shared) {
    using Held = detail::TypedState<State>;
    try {
      const detail::Surroundings<Checked> in{
          param, shared, global_, Generated::kReadsParams ? totals_at(param) : detail::Totals()};
      if (const auto found = state_.find(param.unsafeGetTensorImpl()); found != state_.end()) {
        State& state = detail::exactly<Held>(*found->second).value;
        Generated::complete(state, in);
        return state;
      }
      auto created = std::make_unique<Held>(Generated::create(State(), in));
      State& state = created->value;
      state_.emplace(param.unsafeGetTensorImpl(), std::move(created));
      return state;
    } catch (const detail::rule::Undefined&) {  // NOLINT(bugprone-empty-catch): described below.
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): likewise, with the field's name.
    }
    return detail::exactly<Held>(completed_state(param, group)).value;
  }

  std::shared_ptr<const detail::Adapter> adapter() const final {
    static const auto adapter = std::make_shared<detail::TypedAdapter<Checked, Optimizer>>();
    return adapter;
  }

  Global global_{};
};

}  // namespace optstate
