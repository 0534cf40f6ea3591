// An optimizer together with its parameters' names.
#pragma once

#include <torch/optim/optimizer.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "optstate/bind.hpp"
#include "optstate/named_tensors.hpp"
#include "optstate/options.hpp"
#include "optstate/report.hpp"
#include "optstate/state_dict.hpp"

namespace optstate {

namespace detail {
struct Access;
class KeyedOptimizer;
}  // namespace detail

/// An optimizer with the names of its parameters. Get one from keyed() or make_keyed(). It reads
/// the optimizer's groups anew on each call, and holds the group keys that libtorch has no place
/// for. It is move-only and not thread-safe: do not step while another thread saves or loads.
/// Any use throws Error once it was moved from, or its optimizer was moved from or destroyed.
class Keyed {
 public:
  /// These run around state_dict() and load_state_dict(), and also around save() and load().
  struct Hooks {
    std::function<void()> before_save{};
    /// May edit what is saved. The result is validated.
    std::function<void(StateDict&)> after_save{};
    /// May edit what is loaded, after renames and before any check. It also runs in a dry run.
    /// Tensors from a file are views of a private mapping.
    std::function<void(StateDict&)> before_load{};
    /// Runs after the whole load has been applied. If it throws, the load is not undone.
    std::function<void(const LoadReport&)> after_load{};
  };

  Keyed(Keyed&& other) noexcept;
  Keyed& operator=(Keyed&& other) noexcept;
  ~Keyed();

  torch::optim::Optimizer& optimizer() const;
  const Schema& schema() const;

  /// Steps the optimizer, after any save with SaveOptions::overlap has finished copying.
  at::Tensor step(torch::optim::Optimizer::LossClosure closure = nullptr);
  void zero_grad(bool set_to_none = true);

  /// Adds a group by parameter names. Each must be among those that keyed() was given, or in
  /// `more_names`. The group's options override the optimizer's defaults, and are kept even where
  /// libtorch's own add_param_group() would drop them.
  void add_param_group(const ParamGroup& group, const NamedTensors& more_names = {});

  /// Puts `next` in the place of the parameter `name`, with its names, group and position. Along
  /// `dim`, row i of `next` takes the state of row `sources[i]`, and -1 gives it fresh state.
  /// Throws Error, and changes nothing, if a state field cannot be rearranged in that way. You
  /// must put `next` into the model yourself.
  void replace(const std::string& name, const at::Tensor& next, const at::Tensor& sources,
               std::int64_t dim = 0);

  /// Updates the optimizer after the model's parameters have changed:
  /// - a tensor that is still in the model keeps its state, even under another name;
  /// - a new tensor under an old name takes the old one's place, and has no state;
  /// - a tensor that is no longer in the model leaves its group;
  /// - any other new tensor that requires a gradient joins `group_for_new`, unless that is empty.
  ///
  /// Options and hooks stay. Throws Error, and changes nothing, if the optimizer has state that
  /// spans all parameters, as LBFGS does.
  void rekey(const NamedTensors& named_parameters, std::optional<std::size_t> group_for_new = 0);

  /// A group's keys that the schema does not declare, such as `initial_lr`. They are saved and
  /// loaded with the options. The reference lasts as long as the handle.
  Map& extra_options(std::size_t group);

  /// Creates each parameter's initial state from the schema, without a step. Existing state stays.
  void init_state();

  /// The result's tensors share memory with the live ones. Throws Error if a parameter has no name,
  /// or if the state breaks the schema and so could not be loaded again.
  StateDict state_dict() const;

  /// As load(), from memory. Tensors are copied, except under LoadMode::map.
  LoadReport load_state_dict(StateDict state, const LoadOptions& options = {});

  /// Hooks run in the order that they were added.
  void add_hooks(Hooks hooks);

 private:
  friend struct detail::Access;
  explicit Keyed(std::unique_ptr<detail::KeyedOptimizer> implementation);
  detail::KeyedOptimizer& implementation() const;

  std::unique_ptr<detail::KeyedOptimizer> implementation_;
  detail::Lifetime lifetime_;
};

/// Pairs an optimizer with names. `optimizer` must outlive the result. It must be exactly one of
/// libtorch's six classes, or derive from optstate::Optimizer. For any other class this throws
/// Error, since the class may hold state that optstate does not know of.
///
/// `named_parameters` is any range of names and tensors. It may list tensors that the optimizer
/// does not train, and it may list a tied tensor under each of its names.
Keyed keyed(torch::optim::Optimizer& optimizer, const NamedTensors& named_parameters);

/// For a hand-written optimizer. The handle cannot tell if this one, or the next, is destroyed.
Keyed keyed(torch::optim::Optimizer& optimizer, const NamedTensors& named_parameters,
            const Binding& binding);

/// For a subclass of a libtorch optimizer. By naming the schema, you confirm that the subclass
/// holds no further state. If the schema comes from load_schema(), its rules replace the class's
/// own, and it must have the same fields.
Keyed keyed(torch::optim::Optimizer& optimizer, const NamedTensors& named_parameters,
            const Schema& schema);

namespace detail {
using OptimizerFactory =
    std::function<std::unique_ptr<torch::optim::Optimizer>(std::vector<at::Tensor>)>;
Keyed make_keyed(const OptimizerFactory& factory, const NamedTensors& named_parameters,
                 const std::vector<ParamGroup>& groups);
}  // namespace detail

/// Builds an optimizer that the handle owns. With no `groups`, all parameters form one group.
template <class OptimizerClass, class Defaults>
Keyed make_keyed(const NamedTensors& named_parameters, const Defaults& defaults,
                 const std::vector<ParamGroup>& groups = {}) {
  return detail::make_keyed(
      [&](std::vector<at::Tensor> params) {
        return std::make_unique<OptimizerClass>(std::move(params), defaults);
      },
      named_parameters, groups);
}

}  // namespace optstate
