#pragma once

#include <functional>

#include "load/load.hpp"
#include "optstate/named_tensors.hpp"

namespace optstate::detail {

/// A module's parameters and buffers, by name. They are always filled in place.
class ModuleParticipant : public Participant {
 public:
  explicit ModuleParticipant(std::function<NamedTensors()> tensors)
      : tensors_(std::move(tensors)) {}

  Split split() const override { return Split::by_tensor; }
  NamedTensors tensors() const override { return tensors_(); }
  Entry capture(const SaveOptions& options) const override;
  void stage(Entry& saved, Load& load) override;

 private:
  std::function<NamedTensors()> tensors_;
};

}  // namespace optstate::detail
