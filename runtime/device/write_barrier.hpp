// Holds back writes to tensors that another thread is copying.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <span>
#include <unordered_set>

namespace optstate::detail {

/// Until it is lifted, any of PyTorch's operators that would write to the tensors' memory waits, on
/// any thread and through any alias. It sees no write through a raw pointer, or by a replayed
/// graph.
class WriteBarrier {
 public:
  explicit WriteBarrier(std::span<const at::Tensor> tensors);
  WriteBarrier(const WriteBarrier&) = delete;
  WriteBarrier& operator=(const WriteBarrier&) = delete;
  ~WriteBarrier() { lift(); }

  /// From any thread, any number of times. Returns for how many seconds it has been waited for.
  double lift();
  bool covers(const at::Tensor& tensor) const;

  /// Runs the copy itself, whose thread must not wait for it.
  static void passing(const std::function<void()>& copy);

 private:
  std::unordered_set<const void*> storages_;
};

/// Waits for all barriers. Cheap if there is none. It can be interrupted.
void wait_for_write_barriers();

}  // namespace optstate::detail
