// The bases of optstate::Optimizer<S>.
#pragma once

#include <optional>
#include <string>
#include <unordered_map>

#include "optstate/bind.hpp"
#include "optstate/detail/typed_adapter.hpp"

namespace optstate::detail {

/// What needs no template.
class SchemaOptimizer : public torch::optim::Optimizer, public CarriesSchema {
 public:
  /// For torch::save and torch::load, which have no names and so match by position.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 protected:
  explicit SchemaOptimizer(std::unique_ptr<GroupOptions> defaults);

  /// Calls the closure, if there is one, with gradients on. In a wrapper, the inner optimizer's
  /// step does.
  at::Tensor begin_step(const LossClosure& closure);
  static Record initial_global(const Schema& schema, const Record& first_options);
  [[noreturn]] static void throw_no_update_rule();

  void wrap(std::shared_ptr<torch::optim::Optimizer> inner, const std::optional<Binding>& binding);
  torch::optim::Optimizer& wrapped() const { return *inner_; }
  /// A tensor keeps the first name that it gets.
  void add_names(const NamedTensors& named);
  /// Throws Error if it has none.
  const std::string& name_of(const at::Tensor& param) const;
  static std::vector<at::Tensor> distinct_tensors(const NamedTensors& named);

  void add_group(std::vector<at::Tensor> params, std::unique_ptr<GroupOptions> options);
  /// Through the rules interface, which words the error if a rule has no value.
  torch::optim::OptimizerParamState& completed_state(const at::Tensor& param, std::size_t group);

  /// Counted once for each sweep over the parameters, since their sizes can change between steps. A
  /// sweep ends where it comes back to its first parameter, or has been asked twice for each.
  const Totals& totals_at(const at::Tensor& param) {
    if (calls_left_-- == 0 || param.unsafeGetTensorImpl() == sweep_start_) count_params(param);
    return totals_;
  }
  void end_sweep() { calls_left_ = 0; }

 private:
  friend class KeyedOptimizer;

  void count_params(const at::Tensor& sweep_start);
  const std::string* find_name(const at::Tensor& param) const;
  std::unique_ptr<torch::optim::OptimizerParamState> made_state(
      const at::Tensor& param, std::size_t group, const torch::optim::OptimizerParamState* old);

  std::shared_ptr<torch::optim::Optimizer> inner_;
  std::shared_ptr<const Adapter> inner_adapter_;
  // A weak pointer keeps the address from being used again, and lets the tensor's data go.
  using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  std::unordered_map<const void*, std::pair<Weak, std::string>> names_;
  Totals totals_;
  const void* sweep_start_ = nullptr;
  std::size_t calls_left_ = 0;
};

constexpr bool needs_initialize(const TableSpec* table) {
  for (std::size_t i = 0; table != nullptr && i < table->fields.size(); ++i) {
    if (table->fields[i].initialize || needs_initialize(table->fields[i].table)) return true;
  }
  return false;
}

template <class S>
constexpr SchemaSpec spec_or_none() {
  if constexpr (GeneratedSchema<S>) {
    return SchemaTraits<S>::spec;
  } else {
    return {};
  }
}

/// Declares initialize(), which optstate/optimizer.hpp describes.
template <class S>
class Initializer {
 protected:
  ~Initializer() = default;
  virtual void initialize(const at::Tensor& /*param*/, const typename S::Group& /*group*/,
                          typename S::State& /*state*/) {}
};

template <class S>
  requires(needs_initialize(spec_or_none<S>().state))
class Initializer<S> {
 protected:
  ~Initializer() = default;
  // The schema leaves a field to this function, so your class must override it.
  virtual void initialize(const at::Tensor& param, const typename S::Group& group,
                          typename S::State& state) = 0;
};

template <class S>
  requires(spec_or_none<S>().eager)
class Initializer<S> {
 protected:
  ~Initializer() = default;
  // Eager state is made before your class is constructed, so an override would never run.
  virtual void initialize(const at::Tensor& /*param*/, const typename S::Group& /*group*/,
                          typename S::State& /*state*/) final {}
};

}  // namespace optstate::detail
