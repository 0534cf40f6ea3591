// A Python entry behind the engine's protocol. It only forwards: _entries/protocol.py declares each
// attribute that is read here, and pipeline/entries/ has the policy.
#pragma once

#include "pipeline/entries/dict_optimizer.hpp"
#include "python/binding/values.hpp"

namespace optstate::python {

/// Made and destroyed with the GIL. Each step takes the GIL for as long as it needs it.
class PythonEntry final : public detail::Participant {
 public:
  /// `make()` returns an Entry for one save or load.
  explicit PythonEntry(py::object make) : make_(std::move(make)) {}
  ~PythonEntry() override;

  detail::Description describe() override;
  detail::Description glance() override;
  detail::Description take_names(const std::vector<std::vector<std::string>>& names) override;
  detail::Entry capture(const SaveOptions& options) override;
  Map attributes() override;
  std::vector<at::Tensor> hold_steady() override;
  void plan(detail::Entry& saved, detail::Load& load) override;
  void apply(const Map& attributes) override;
  std::optional<detail::Evidence> confirm() override;
  void undo() override;
  void finish(const LoadReport& report) override;
  Remarks take_remarks() override;

 private:
  detail::Description description_of(const py::object& about);
  void read_layout(const py::object& layout, detail::Description& out);
  detail::StateTable table_of(py::handle captured);
  void set_rank_count(const Ranks* ranks);
  void plan_module(Map& saved, detail::Load& load);
  void plan_optimizer(detail::StateTable& saved, detail::Load& load);
  void plan_state(const Value& saved, detail::Load& load);

  py::object make_;
  py::object entry_;
  detail::Role role_ = detail::Role::state;
  NamedTensors tensors_;
  std::optional<detail::DictOptimizer> optimizer_;
  /// The captured state. To drop the last reference from C++ to a tensor takes the GIL, which a
  /// save would otherwise wait for once for each.
  std::vector<at::Tensor> captured_;
  /// What apply() is to get: as the engine planned it, and ready for its first call.
  Value given_;
  py::object ready_;
  Map script_attributes_;
};

}  // namespace optstate::python
