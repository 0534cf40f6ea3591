// Lookahead (Zhang and others, 2019) around any optimizer, on the shipped schema:
//
//   examples::Lookahead optimizer(std::make_unique<examples::Soap>(model->parameters()));
#pragma once

#include <optstate/schemas/lookahead.hpp>
#include <stdexcept>

namespace examples {

struct Lookahead : optstate::Optimizer<optstate::schemas::lookahead::Lookahead> {
  using Optimizer::Optimizer;

  void begin_group(Group& group) override {
    if (global().pullback_momentum != optstate::schemas::lookahead::Pullback::none)
      throw std::invalid_argument("this Lookahead leaves the inner optimizer's momentum alone");
    if (++group.counter >= global().k) group.counter = 0;
  }

  void update(const at::Tensor& param, const Group& group, State& state) override {
    if (group.counter == 0)
      state.slow_params.copy_(param.lerp_(state.slow_params, 1 - global().alpha));
  }
};

}  // namespace examples
