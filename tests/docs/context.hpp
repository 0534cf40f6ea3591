// What the manual's C++ blocks take for granted. They are compiled, and never linked.
#pragma once

#include <torch/torch.h>

#include <iostream>
#include <optstate/optstate.hpp>
#include <optstate/schemas/lion.hpp>

namespace docs {

struct Progress {
  std::int64_t step = 0;
};

using Mine = optstate::schemas::lion::Lion;

struct MyOptions : torch::optim::OptimizerCloneableOptions<MyOptions> {
  double rate = 0;
  std::tuple<double, double> betas;
};

struct MyParamState : torch::optim::OptimizerCloneableParamState<MyParamState> {
  TORCH_ARG(at::Tensor, momentum);
};

struct MyOptimizer : torch::optim::Optimizer {
  at::Tensor step(LossClosure closure) override;
};

extern torch::nn::Linear model;
extern torch::optim::AdamW adamw;
extern MyOptimizer mine;
extern optstate::Keyed optimizer;
extern optstate::Checkpoint checkpoint;
extern Progress progress;
extern std::string path;

void train_one_step();

}  // namespace docs
