// Muon (Jordan and others, 2024) in torch.optim's variant, on the shipped schema.
#pragma once

#include <ATen/ops/addmm.h>

#include <algorithm>
#include <cmath>
#include <optstate/schemas/muon.hpp>

namespace examples {

struct Muon : optstate::Optimizer<optstate::schemas::muon::Muon> {
  using Optimizer::Optimizer;

  // Newton-Schulz steps push every singular value towards one.
  static at::Tensor orthogonalized(const at::Tensor& matrix, const Group& group) {
    if (matrix.size(0) > matrix.size(1)) return orthogonalized(matrix.t(), group).t();
    at::Tensor x = matrix.to(at::kBFloat16);
    x = x / x.norm().clamp_min(group.eps);
    for (std::int64_t i = 0; i < group.ns_steps; ++i) {
      const at::Tensor gram = x.mm(x.t());
      x = at::addmm(x, at::addmm(gram, gram, gram, group.ns_b, group.ns_c), x, group.ns_a);
    }
    return x;
  }

  static double lr_scale(double rows, double columns, const Group& group) {
    using enum optstate::schemas::muon::AdjustLr;
    if (group.adjust_lr_fn == match_rms_adamw) return 0.2 * std::sqrt(std::max(rows, columns));
    const double ratio = rows / columns;
    return std::sqrt(group.adjust_lr_fn == spectral_unclamped ? ratio : std::max(1.0, ratio));
  }

  void update(const at::Tensor& param, const Group& group, State& state) override {
    const at::Tensor& momentum = state.momentum_buffer.lerp_(param.grad(), 1 - group.momentum);
    const at::Tensor direction =
        group.nesterov ? param.grad().lerp(momentum, group.momentum) : momentum;
    const double scale =
        lr_scale(static_cast<double>(param.size(0)), static_cast<double>(param.size(1)), group);
    param.mul_(1 - (group.lr * group.weight_decay));
    param.add_(orthogonalized(direction, group), -group.lr * scale);
  }
};

}  // namespace examples
