// Continues a Python run in C++, and hands it back:
//
//   torch.save({"model": model.state_dict(), "optimizer": adamw.state_dict(), "step": step}, IN)
//   continue_python IN OUT.pt STEPS
//
// The model is nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1)), and fits a sine.
#include <torch/torch.h>

#include <iostream>
#include <optstate/optstate.hpp>

int main(int argc, char** argv) try {
  if (argc != 4) {
    std::cerr << "usage: continue_python IN OUT.pt STEPS\n";
    return 2;
  }
  torch::nn::Sequential model(torch::nn::Linear(4, 16), torch::nn::Tanh(),
                              torch::nn::Linear(16, 1));
  torch::optim::AdamW adamw(model->parameters());
  auto optimizer = optstate::keyed(adamw, model->named_parameters());
  std::int64_t step = 0;

  optstate::Checkpoint checkpoint;
  checkpoint.add("model", *model).add("optimizer", optimizer).add("step", step);
  // Python records names only if its optimizer was built from named_parameters().
  std::cout << checkpoint.load(argv[1], {.by_position = true}) << '\n';

  const at::Tensor inputs = torch::linspace(-2, 2, 128).view({32, 4});
  for (const std::int64_t last = step + std::stoll(argv[3]); step < last; ++step) {
    optimizer.zero_grad();
    torch::mse_loss(model->forward(inputs), inputs.sum(1, true).sin()).backward();
    optimizer.step();
  }
  checkpoint.save(argv[2]);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
