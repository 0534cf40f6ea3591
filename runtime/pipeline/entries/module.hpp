// A module's part of a save and a load, for libtorch and Python alike.
#pragma once

#include <functional>
#include <set>

#include "optstate/named_tensors.hpp"
#include "pipeline/load/staging.hpp"

namespace optstate::detail {

/// Where a module's tensors should land, by name. By default all are filled in place.
struct ModulePlan {
  /// Those that its own code loads, and of them, those whose shape and type that code judges.
  std::set<std::string> own{};
  std::set<std::string> any_shape{};
  /// Submodules that were saved by an older version, whose keys they may migrate.
  std::vector<std::string> migrating{};

  /// Its frozen base model, which the file describes and does not hold.
  std::set<std::string> left_out{};
  Problems base_differences{};
  std::vector<std::string> only_in_saved_base{};
  /// For any problem with this module.
  std::string hint{};
};

/// Renames `saved`, checks and casts each tensor, and applies the missing and unexpected policies.
/// Returns what the module's own code is to load, read if the load wants data.
Map plan_module(Map& saved, const NamedTensors& live, const ModulePlan& plan, Load& load);

/// The `_metadata` of a saved state_dict(), by each submodule's new name. None if it has none.
Value saved_versions(const Map& tensors, const Load& load);

/// A TorchScript module's other attributes lie beside its tensors, as `_metadata` does, so that any
/// load_state_dict() passes over them.
void put_script_attributes(Map& tensors, Map attributes);
/// By their new names.
Map saved_script_attributes(const Map& tensors, const Load& load);

/// Parameters and buffers with no loading code of their own.
class ModuleParticipant : public Participant {
 public:
  using Source = std::function<NamedTensors()>;
  ModuleParticipant(Source parameters, Source buffers)
      : parameters_(std::move(parameters)), buffers_(std::move(buffers)) {}

  Description describe() override;
  Entry capture(const SaveOptions& options) override;
  std::vector<at::Tensor> hold_steady() override;
  void plan(Entry& saved, Load& load) override;

 private:
  NamedTensors tensors() const;

  Source parameters_;
  Source buffers_;
};

}  // namespace optstate::detail
