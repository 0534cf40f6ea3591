// The parts of optstate::Optimizer<S> that its users do not see.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "optstate/detail/adapter.hpp"
#include "optstate/detail/compiled.hpp"

namespace optstate::detail {

/// Keeps a wrong template argument from adding errors after its static_assert.
struct NoSchema {
  using Group = NoFields;
  using State = NoFields;
  using Global = NoFields;
};

/// A wrapper's group passes its learning rate on to the inner optimizer's.
struct GroupOptions : torch::optim::OptimizerOptions {
  double get_lr() const final;
  void set_lr(double new_lr) final;
  /// Null if it has none of its own.
  virtual double* lr() = 0;

  torch::optim::Optimizer* inner = nullptr;
  std::size_t group = 0;
};

template <class Group>
struct TypedOptions final : GroupOptions {
  explicit TypedOptions(Group options) : value(std::move(options)) {}

  std::unique_ptr<OptimizerOptions> clone() const override {
    return std::make_unique<TypedOptions>(*this);
  }

  double* lr() override {
    if constexpr (requires { requires std::same_as<decltype(Group::lr), double>; }) {
      return &value.lr;
    } else if constexpr (requires {
                           requires std::same_as<decltype(Group::lr), std::optional<double>>;
                         }) {
      return value.lr ? &*value.lr : nullptr;
    } else {
      return nullptr;
    }
  }

  Group value;
};

template <class State>
struct TypedState final : torch::optim::OptimizerParamState {
  explicit TypedState(State state) : value(std::move(state)) {}

  std::unique_ptr<OptimizerParamState> clone() const override {
    return std::make_unique<TypedState>(value);
  }

  State value;
};

template <class S, class OptimizerClass>
class TypedAdapter final : public Adapter {
  using HostOptions = TypedOptions<typename S::Group>;
  using HostState = TypedState<typename S::State>;

 public:
  const Schema& schema() const override { return schema_of<S>(); }
  bool accepts(const torch::optim::Optimizer& optimizer) const override {
    return dynamic_cast<const OptimizerClass*>(&optimizer) != nullptr;
  }
  bool creates_missing_fields() const override { return true; }
  bool holds_option(std::string_view /*name*/) const override { return true; }
  std::string_view requirement(std::string_view /*name*/) const override { return {}; }

  void read_options(const Options& options, Record& out) const override {
    Compiled<S>::flatten(exactly<HostOptions>(options).value, out);
  }
  void read_state(const State& state, Record& out) const override {
    Compiled<S>::flatten(exactly<HostState>(state).value, out);
  }
  void read_global(const torch::optim::Optimizer& optimizer, Record& out) const override {
    Compiled<S>::flatten(static_cast<const OptimizerClass&>(optimizer).global(), out);
  }

  Commit stage_options(Options& live, Record& record) const override {
    return assignment(exactly<HostOptions>(live).value, unflattened<S, typename S::Group>(record));
  }
  std::unique_ptr<State> make_state(Record& record) const override {
    return std::make_unique<HostState>(unflattened<S, typename S::State>(record));
  }
  Commit stage_global(torch::optim::Optimizer& live, Record& record) const override {
    return assignment(static_cast<OptimizerClass&>(live).global(),
                      unflattened<S, typename S::Global>(record));
  }
};

}  // namespace optstate::detail
