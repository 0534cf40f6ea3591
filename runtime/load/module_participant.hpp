#pragma once

#include <functional>

#include "load/load.hpp"
#include "optstate/detail/named_tensors.hpp"

namespace optstate::detail {

/// A module's parameters and buffers, by name. They are always filled in place.
class ModuleParticipant final : public Participant {
 public:
  explicit ModuleParticipant(std::function<NamedTensors()> tensors)
      : tensors_(std::move(tensors)) {}

  bool is_module() const override { return true; }
  Entry capture(const SaveOptions& options) const override;
  void stage(Entry& saved, Load& load) override;

 private:
  std::function<NamedTensors()> tensors_;
};

}  // namespace optstate::detail
