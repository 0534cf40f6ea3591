// A schema and an update rule make a complete torch::optim::Optimizer.
#pragma once

#include <ATen/core/grad_mode.h>

#include <memory>
#include <utility>
#include <vector>

#include "optstate/detail/schema_optimizer.hpp"
#include "optstate/save_handle.hpp"

namespace optstate {

/// Derive from this and override update(). Schedulers, keyed(), save(), load() and torch::save
/// then work with no more code. Not thread-safe.
///
/// You may also override `void initialize(const at::Tensor& param, const Group&, State&)`. It runs
/// once for each parameter, on its new state, with autograd turned off. You must override it if the
/// schema marks a field `initialize`; such a field arrives as zeros of its shape.
template <class S>
class Optimizer : public detail::SchemaOptimizer,
                  public detail::Initializer<
                      std::conditional_t<detail::GeneratedSchema<S>, S, detail::NoSchema>> {
  static_assert(
      detail::GeneratedSchema<S>,
      "optstate: this is not a schema; name the table that has the 'optimizer' attribute");
  using Checked = std::conditional_t<detail::GeneratedSchema<S>, S, detail::NoSchema>;
  using Generated = detail::Compiled<Checked>;
  static constexpr bool kWraps = detail::spec_or_none<S>().wrapper.has_value();

 public:
  using Group = typename Checked::Group;
  using State = typename Checked::State;
  using Global = typename Checked::Global;

  struct ParamsAndOptions {
    std::vector<at::Tensor> params;
    Group options{};
  };

  /// The constructors throw Error for options or parameters that fail the schema's checks. Names
  /// are needed only if a rule reads `param.name`.
  explicit Optimizer(std::vector<at::Tensor> params, const Group& options = {})
    requires(!kWraps)
      : Optimizer(std::vector<ParamsAndOptions>{{std::move(params), options}}, options) {}
  template <class Named>
    requires(!kWraps && detail::NamedRange<Named>)
  explicit Optimizer(const Named& named_parameters, const Group& options = {})
      : Optimizer(std::vector<ParamsAndOptions>{{distinct_tensors(named_parameters), options}},
                  options, named_parameters) {}
  explicit Optimizer(const std::vector<ParamsAndOptions>& groups, const Group& defaults = {},
                     const NamedTensors& names = {})
    requires(!kWraps)
      : SchemaOptimizer(std::make_unique<detail::TypedOptions<Group>>(defaults)) {
    start_global(groups.empty() ? defaults : groups.front().options);
    add_names(names);
    for (const ParamsAndOptions& group : groups) add_param_group(group.params, group.options);
  }

  /// For a schema that has an optstate.Optimizer. The wrapper takes the inner optimizer's groups,
  /// and gives each these options. `inner` is anything that keyed() takes, with that `binding`.
  explicit Optimizer(std::shared_ptr<torch::optim::Optimizer> inner, const Group& options = {},
                     const std::optional<Binding>& binding = {})
    requires(kWraps)
      : SchemaOptimizer(std::make_unique<detail::TypedOptions<Group>>(options)) {
    start_global(options);
    wrap(std::move(inner), binding);
    for (const auto& group : wrapped().param_groups()) add_param_group(group.params(), options);
  }
  torch::optim::Optimizer& inner() const
    requires(kWraps)
  {
    return wrapped();
  }

  /// Use this in place of libtorch's method, which would replace `options` with the defaults. In a
  /// wrapper, add the same parameters to inner() too.
  void add_param_group(std::vector<at::Tensor> params, const Group& options,
                       const NamedTensors& names = {}) {
    add_names(names);
    add_group(std::move(params), std::make_unique<detail::TypedOptions<Group>>(options));
  }

  /// A group's options, which may be changed between steps.
  Group& options(std::size_t group = 0) {
    return detail::exactly<detail::TypedOptions<Group>>(param_groups_.at(group).options()).value;
  }

  /// Optimizer-wide state.
  Global& global() { return global_; }
  const Global& global() const { return global_; }

  /// Calls begin_group() for each group, and update() for each of its parameters that has a
  /// gradient. A wrapper first steps inner().
  at::Tensor step(LossClosure closure = nullptr) override {
    at::Tensor loss = begin_step(closure);
    detail::finish_overlapped_copies();
    const at::NoGradGuard no_grad;
    end_sweep();
    for (std::size_t group = 0; group < param_groups_.size(); ++group) {
      Group& shared = options(group);
      begin_group(shared);
      for (const at::Tensor& param : param_groups_[group].params()) {
        if (param.grad().defined()) update(param, shared, completed(param, group, shared));
      }
    }
    return loss;
  }

 protected:
  /// Runs once for each group in each step, with autograd turned off. It may change what the group
  /// accumulates, such as a step count.
  virtual void begin_group(Group& /*group*/) {}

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
  using Held = detail::TypedState<State>;

  void start_global(const Group& first_options) {
    detail::Record global =
        initial_global(schema_of<S>(), detail::flattened<Checked>(first_options));
    Generated::unflatten(global, global_);
  }

  State& completed(const at::Tensor& param, std::size_t group, const Group& shared) {
    std::unique_ptr<Held> created;
    try {
      const detail::Surroundings<Checked> in{
          param, shared, global_, Generated::kReadsParams ? totals_at(param) : detail::Totals(),
          Generated::kReadsName ? name_of(param) : std::string_view()};
      if (const auto found = state_.find(param.unsafeGetTensorImpl()); found != state_.end()) {
        State& state = detail::exactly<Held>(*found->second).value;
        Generated::complete(state, in);
        return state;
      }
      created = std::make_unique<Held>(Generated::create(State(), in));
    } catch (const detail::rule::Undefined&) {  // NOLINT(bugprone-empty-catch): described below.
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): likewise, with the field's name.
    }
    if (!created) return detail::exactly<Held>(completed_state(param, group)).value;
    initialize_state(param, group, *created);
    State& state = created->value;
    state_.emplace(param.unsafeGetTensorImpl(), std::move(created));
    return state;
  }

  void initialize_state(const at::Tensor& param, std::size_t group,
                        torch::optim::OptimizerParamState& state) final {
    const at::NoGradGuard no_grad;
    this->initialize(param, options(group), detail::exactly<Held>(state).value);
  }

  std::shared_ptr<const detail::Adapter> adapter() const final {
    static const auto adapter = std::make_shared<detail::TypedAdapter<Checked, Optimizer>>();
    return adapter;
  }

  Global global_{};
};

}  // namespace optstate
