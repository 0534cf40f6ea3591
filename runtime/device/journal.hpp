// Watches which tensors foreign code uses, so that a load can be undone without copying them all.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace optstate::detail {

/// It sees each of PyTorch's operators on this thread, and no write through a raw pointer.
class Journal {
 public:
  /// Runs `body`. Before that first writes to a tensor that it did not make, the tensor is copied
  /// to the host. `on_use` gets every tensor that it reads or writes.
  void watch(const std::function<void()>& body,
             const std::function<void(const at::Tensor&)>& on_use);

  /// Copies a tensor to the host, as if it were about to be written to.
  void keep(const at::Tensor& tensor);

  /// Puts all copies back, and drops them. Throws Error if one could not be made.
  void restore();

 private:
  struct Copy {
    at::Tensor place;
    at::Tensor values;
  };
  std::vector<Copy> copies_;
  bool is_complete_ = true;
};

}  // namespace optstate::detail
