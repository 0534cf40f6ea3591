#pragma once

#include "factored.hpp"

namespace optstate::test {

using demo::factored::Factored;

struct FactoredOptimizer : Optimizer<Factored> {
  using Optimizer::Optimizer;

  void update(const at::Tensor& param, const Group& group, State& state) override {
    const at::Tensor& grad = param.grad();
    const at::Tensor& variance = param.dim() > 1 ? state.row_var : state.variance;
    variance.lerp_(param.dim() > 1 ? grad.square().mean(-1, true) : grad.square(), 1 - group.beta2);
    const at::Tensor direction =
        group.beta1 > 0 ? state.exp_avg.lerp_(grad, 1 - group.beta1) : grad;
    param.addcdiv_(direction, variance.sqrt().add(1e-3),
                   -group.lr / static_cast<double>(++state.step));
  }
};

}  // namespace optstate::test
