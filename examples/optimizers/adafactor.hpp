// Adafactor (Shazeer and Stern, 2018) in torch.optim's variant, on the shipped schema.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <optstate/schemas/adafactor.hpp>

namespace examples {

struct Adafactor : optstate::Optimizer<optstate::schemas::adafactor::Adafactor> {
  using Optimizer::Optimizer;

  static double rms(const at::Tensor& tensor) {
    return std::sqrt(tensor.square().mean().item<double>());
  }

  static double epsilon(at::ScalarType dtype) {
    if (dtype == at::kDouble) return std::numeric_limits<double>::epsilon();
    if (dtype == at::kHalf) return std::numeric_limits<c10::Half>::epsilon();
    if (dtype == at::kBFloat16) return std::numeric_limits<c10::BFloat16>::epsilon();
    return std::numeric_limits<float>::epsilon();
  }

  void update(const at::Tensor& param, const Group& group, State& state) override {
    const at::Tensor grad = group.maximize ? -param.grad() : param.grad();
    const auto step = static_cast<double>(++state.step);
    const double forgetting = std::pow(step, group.beta2_decay);
    const double floor = group.eps1.value_or(epsilon(param.scalar_type()));
    const double size = std::max(group.eps2, rms(param)) * std::min(group.lr, 1 / std::sqrt(step));

    at::Tensor variance;
    if (param.dim() > 1) {
      state.row_var.lerp_(grad.square().mean(-1, /*keepdim=*/true), forgetting);
      state.col_var.lerp_(grad.square().mean(-2, /*keepdim=*/true), forgetting);
      variance =
          state.row_var * state.col_var / state.row_var.mean(-2, /*keepdim=*/true).clamp_min(floor);
    } else {
      variance = state.variance.lerp_(grad.square(), forgetting);
    }
    const at::Tensor direction = grad * variance.clamp_min(floor * floor).rsqrt();
    param.mul_(1 - (group.lr * group.weight_decay));
    param.add_(direction, -size / std::max(1.0, rms(direction) / group.d));
  }
};

}  // namespace examples
