#include "libtorch/step_watch.hpp"

#include "pipeline/whole/gradients.hpp"
#include "state/tensor_info.hpp"

namespace optstate::detail {

StepWatch::~StepWatch() {
  for (const Watched& watched : watched_) watched.param.remove_hook(watched.hook);
}

void StepWatch::watch(const at::Tensor& param) {
  if (known_.count(param.unsafeGetTensorImpl()) > 0 || !param.requires_grad()) return;
  const auto version = std::make_shared<std::atomic<std::int64_t>>(param._version());
  // With the counter alone, since a hook that held its tensor would keep it alive.
  const unsigned hook =
      param.register_hook([version, counter = param.unsafeGetTensorImpl()->version_counter()](
                              const at::Tensor&) { *version = counter.current_version(); });
  watched_.push_back({param, hook, version});
  known_.insert(param.unsafeGetTensorImpl());
}

void StepWatch::mark_used_gradients() const {
  for (const Watched& watched : watched_) {
    prefetch(ahead_of(watched, watched_).param);
    if (watched.param._version() != *watched.version_at_backward)
      mark_gradient_as_used(watched.param);
  }
}

void StepWatch::forget_changes() const {
  for (const Watched& watched : watched_) *watched.version_at_backward = watched.param._version();
}

}  // namespace optstate::detail
