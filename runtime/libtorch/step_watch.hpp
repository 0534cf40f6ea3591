// libtorch's step() has no hooks, so this tells from the parameters whether one has happened.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/flat_hash_map.h>

#include <atomic>
#include <memory>
#include <vector>

namespace optstate::detail {

/// A parameter that has changed since its last backward pass has had a step.
class StepWatch {
 public:
  StepWatch() = default;
  StepWatch(const StepWatch&) = delete;
  StepWatch& operator=(const StepWatch&) = delete;
  ~StepWatch();

  /// Passes over one that it watches already, or that takes no gradient.
  void watch(const at::Tensor& param);
  void mark_used_gradients() const;
  /// After a change that was no step.
  void forget_changes() const;

 private:
  struct Watched {
    at::Tensor param;
    unsigned hook;
    std::shared_ptr<std::atomic<std::int64_t>> version_at_backward;
  };
  std::vector<Watched> watched_;  // In the order of the groups, which is that of their memory.
  ska::flat_hash_set<const void*> known_;
};

}  // namespace optstate::detail
