#include "libtorch/step_watch.hpp"

#include "pipeline/whole/gradients.hpp"

namespace optstate::detail {

StepWatch::~StepWatch() {
  for (const auto& [key, watched] : watched_) watched.param.remove_hook(watched.hook);
}

void StepWatch::watch(const at::Tensor& param) {
  if (!param.requires_grad() || watched_.count(param.unsafeGetTensorImpl()) > 0) return;
  const auto version = std::make_shared<std::atomic<std::int64_t>>(param._version());
  // With the counter alone, since a hook that held its tensor would keep it alive.
  const unsigned hook =
      param.register_hook([version, counter = param.unsafeGetTensorImpl()->version_counter()](
                              const at::Tensor&) { *version = counter.current_version(); });
  watched_.emplace(param.unsafeGetTensorImpl(), Watched{param, hook, version});
}

void StepWatch::mark_used_gradients() const {
  for (const auto& [key, watched] : watched_) {
    if (watched.param._version() != *watched.version_at_backward)
      mark_gradient_as_used(watched.param);
  }
}

void StepWatch::forget_changes() const {
  for (const auto& [key, watched] : watched_)
    *watched.version_at_backward = watched.param._version();
}

}  // namespace optstate::detail
