// What a Keyed handle owns: a libtorch optimizer's names, adapter, hooks, and the options that its
// class has no place for.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <deque>
#include <memory>
#include <vector>

#include "libtorch/step_watch.hpp"
#include "optstate/combined.hpp"
#include "optstate/detail/access.hpp"
#include "optstate/detail/typed_state.hpp"
#include "optstate/keyed.hpp"
#include "pipeline/live_optimizer.hpp"
#include "pipeline/load/load.hpp"
#include "pipeline/load/optimizer.hpp"
#include "pipeline/save/save.hpp"

namespace optstate::detail {

/// Names by tensor. It keeps the tensors alive, so that an address is never reused.
class ParamNames {
 public:
  /// Throws Error, and adds nothing, if one name is given to two tensors.
  void add(const NamedTensors& named);

  /// Gives a tensor's names to `next`, which has no other.
  void replace(const at::Tensor& old, const at::Tensor& next);

  static constexpr std::size_t kUnnamed = -1;
  /// Distinct tensors are numbered from zero.
  std::size_t number_of(const void* tensor_impl) const;
  std::size_t count() const { return names_.size(); }
  std::span<const std::string> names(std::size_t number) const { return names_[number]; }
  const at::Tensor* find(const std::string& name) const { return tensors_.find(name); }

 private:
  Dict<at::Tensor> tensors_;
  ska::flat_hash_map<const void*, std::size_t> numbers_;
  std::deque<c10::SmallVector<std::string, 1>> names_;
};

class KeyedOptimizer final : public Participant {
 public:
  KeyedOptimizer(torch::optim::Optimizer& optimizer, std::shared_ptr<const Adapter> adapter,
                 const NamedTensors& named_parameters);

  Description describe() override;
  Description glance() override;
  Description take_names(const std::vector<std::vector<std::string>>& names) override;
  Entry capture(const SaveOptions& options) override;
  std::vector<at::Tensor> hold_steady() override { return params(); }
  void plan(Entry& saved, Load& load) override;
  void finish(const LoadReport& report) override;

  const Schema* schema() const { return loaded_schema_ ? &*loaded_schema_ : &adapter_->schema(); }
  NamedTensors tensors() const { return named_params(live()); }
  torch::optim::Optimizer& optimizer() const { return optimizer_; }
  /// Throws Error if the optimizer was moved from, or is known to be destroyed.
  void require_optimizer() const;
  const std::shared_ptr<const Adapter>& adapter() const { return adapter_; }
  /// In place of all that it has. The optimizer itself is not told.
  void use_names(const NamedTensors& named) { (names_ = {}).add(named); }
  void own(std::unique_ptr<torch::optim::Optimizer> optimizer) { owned_ = std::move(optimizer); }
  /// In place of the class's own. Throws Error unless it has the same fields.
  void use_schema(const Schema& schema);
  /// For an optimizer in a Checkpoint.
  void leave_names_to_modules() { takes_names_ = true; }
  void watch_steps();
  void add_hooks(Keyed::Hooks hooks) { hooks_.push_back(std::move(hooks)); }
  Map& extra_options(std::size_t group);
  void add_param_group(const ParamGroup& group, const NamedTensors& more_names);
  void init_state(bool with_inner = true);
  void replace(const std::string& name, const at::Tensor& next, const at::Tensor& sources,
               std::int64_t dim);
  void rekey(const NamedTensors& named_parameters, std::optional<std::size_t> group_for_new);

  /// Gives the sink the live state as it is. Returns false, and gives nothing, where the state has
  /// to be captured: for hooks, or to be read by another schema than its own.
  bool read_directly(const Schema& wanted, RecordSink& sink) const;

  /// Throws Error for a parameter with no name.
  LiveOptimizer live() const;

 private:
  class Receiver;

  /// A group's options that the class has no place for.
  struct KeptOptions {
    Map declared{};
    Map extra{};
  };

  /// Of a wrapper, with the names that this one has now.
  KeyedOptimizer& inner() const;
  /// Whether its schema, or an inner one, has an option under this key.
  bool declares_option(const Key& key) const;
  void share_names(const NamedTensors& named) const;
  void plan_alone(StateTable& saved, Load& load);
  /// Each once, in the order of the groups.
  std::vector<at::Tensor> params() const;
  void visit_params(const std::function<void(const at::Tensor&)>& visit) const;
  bool is_honoured(const FieldRules& option, const Record& options) const;
  Record options_of(const torch::optim::OptimizerOptions& options, const KeptOptions& kept) const;
  /// Throws Error if the class cannot do without them.
  KeptOptions options_to_keep(Record& options) const;

  std::unique_ptr<torch::optim::Optimizer> owned_;
  torch::optim::Optimizer& optimizer_;
  LifeWatch life_;
  std::shared_ptr<const Adapter> adapter_;
  std::unique_ptr<KeyedOptimizer> inner_;
  std::optional<Schema> loaded_schema_;
  ParamNames names_;
  std::deque<KeptOptions> kept_;  // By group; may be shorter than the live groups.
  Map extra_global_;
  std::vector<Keyed::Hooks> hooks_;
  bool takes_names_ = false;
  StepWatch steps_;
};

std::vector<Member> members_of(const Keyed& optimizer);
/// Each part is the entry `name`.`prefix`.
std::vector<Member> members_of(const Combined& optimizers, const std::string& name = "optimizer");

/// Throws Error unless the options pass the schema's checks.
Record checked_options(const Schema& schema, const Map& wire, const Record& global,
                       std::size_t group);

/// Null for a parameter that has none.
using NameOf = std::function<const std::string*(const at::Tensor& param)>;
Path path_of_param(const std::string* name, std::size_t group, std::int64_t position);

/// Throws Error with each of a new group's parameters that fails the schema's `check`.
void require_fit_params(const Schema& schema, const Record& global, Record options,
                        std::size_t group, const std::vector<at::Tensor>& params,
                        const NameOf& name_of);

/// Throws Error for a tensor that cannot be trained or that the optimizer already has.
void append_group(torch::optim::Optimizer& optimizer, std::vector<at::Tensor> params,
                  std::unique_ptr<torch::optim::OptimizerOptions> options);

}  // namespace optstate::detail
