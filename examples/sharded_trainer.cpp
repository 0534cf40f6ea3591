// Trains tables whose rows are spread over the ranks, and resumes on any number of them.
//
//   torchrun --standalone --nproc-per-node 4 --no-python sharded_trainer DIRECTORY STEPS
//
// Each row has its own loss, so ranks need no exchange of gradients.
#include <torch/torch.h>

#include <iostream>
#include <optstate/optstate.hpp>

namespace {

constexpr std::int64_t kWidth = 64;

struct Tables : torch::nn::Module {
  explicit Tables(optstate::Ranks& ranks) {
    add_table("users", 1001, ranks);
    add_table("countries", 4, ranks);  // With more ranks than rows, some shards are empty.
    register_parameter("bias", torch::zeros({1, kWidth}));  // Not declared, so replicated.
    first_rows["bias"] = 0;
  }

  void add_table(const std::string& name, std::int64_t rows, optstate::Ranks& ranks) {
    const std::int64_t first = first_rows[name] = rows * ranks.rank() / ranks.size();
    const std::int64_t end = rows * (ranks.rank() + 1) / ranks.size();
    const at::Tensor shard = register_parameter(name, torch::zeros({end - first, kWidth}));
    ranks.declare(shard, {.shape = {rows, kWidth}, .offsets = {first, 0}});
  }

  at::Tensor loss(std::int64_t step) {
    at::Tensor total = torch::zeros({});
    for (const auto& entry : named_parameters()) {
      const at::Tensor& table = entry.value();
      const at::Tensor cells = torch::arange(table.numel()) + (first_rows.at(entry.key()) * kWidth);
      const at::Tensor target = (cells * (step + 7) % 101).view_as(table) / 50.0;
      total = total + (table - target).square().sum();
    }
    return total;
  }

  std::map<std::string, std::int64_t> first_rows;
};

void train(const std::string& path, std::int64_t steps) {
  optstate::Ranks ranks = optstate::Ranks::from_environment();
  Tables model(ranks);
  torch::optim::AdamW adamw(model.parameters(), 0.05);
  auto optimizer = optstate::keyed(adamw, model.named_parameters());
  std::int64_t step = 0;

  optstate::Checkpoint checkpoint;
  checkpoint.add("model", model).add("optimizer", optimizer).add("step", step);
  optstate::CheckpointDirectory directory(path, {.ranks = &ranks});
  if (directory.resume(checkpoint).step && ranks.rank() == 0)
    std::cout << "resumed from step " << step << " on " << ranks.size() << " ranks\n";

  while (step < steps) {
    optimizer.zero_grad();
    model.loss(step).backward();
    optimizer.step();
    if (++step % 10 == 0) directory.save_async(step, checkpoint);
  }
  directory.wait();
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> arguments(argv, argv + argc);
    train(arguments.at(1), std::stoll(arguments.at(2)));
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
