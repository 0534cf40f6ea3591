// Trains on a text, with dropout, a schedule and shuffled data, and resumes if it finds a
// checkpoint. On SIGTERM it saves and stops, as a preempted job would. Prints each loss exactly.
//
//   demo_trainer TEXT DIRECTORY STEPS SEED WIDTH forward|reversed
#include <ATen/CPUGeneratorImpl.h>

#include <csignal>
#include <fstream>
#include <iostream>
#include <numeric>
#include <optstate/optstate.hpp>
#include <random>

#include "model.hpp"

namespace demo {

struct Progress {
  std::int64_t step = 0;
  std::vector<std::int64_t> unseen;  // This epoch's remaining windows of the text.
  std::mt19937 shuffler;
};

namespace {

volatile std::sig_atomic_t preempted = 0;

at::Tensor read_windows(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  const std::vector<std::uint8_t> text(std::istreambuf_iterator<char>(file), {});
  return torch::tensor(text).to(at::kLong).unfold(0, kContext + 1, kContext);
}

at::Tensor next_batch(const at::Tensor& windows, Progress& progress) {
  std::vector<at::Tensor> rows;
  while (rows.size() < 16) {
    if (progress.unseen.empty()) {
      progress.unseen.resize(static_cast<std::size_t>(windows.size(0)));
      std::iota(progress.unseen.begin(), progress.unseen.end(), 0);
      std::ranges::shuffle(progress.unseen, progress.shuffler);
    }
    rows.push_back(windows[progress.unseen.back()]);
    progress.unseen.pop_back();
  }
  return torch::stack(rows);
}

void train(const std::vector<std::string>& arguments) {
  const at::Tensor windows = read_windows(arguments.at(1));
  const std::string& path = arguments.at(2);
  const std::int64_t steps = std::stoll(arguments.at(3));
  const std::uint64_t seed = std::stoull(arguments.at(4));
  torch::set_num_threads(1);
  torch::manual_seed(seed);
  Transformer model(std::stoll(arguments.at(5)));
  std::vector<at::Tensor> parameters = model.parameters();
  if (arguments.at(6) == "reversed") std::ranges::reverse(parameters);

  torch::optim::AdamW adamw(parameters, 3e-3);
  torch::optim::StepLR schedule(adamw, 25, 0.8);
  auto optimizer = optstate::keyed(adamw, model.named_parameters());
  at::Generator dropout = at::detail::getDefaultCPUGenerator();
  Progress progress{.step = 0, .unseen = {}, .shuffler = std::mt19937(seed)};

  optstate::Checkpoint checkpoint;
  checkpoint.add("model", model).add("optimizer", optimizer).add("schedule", schedule);
  checkpoint.add("dropout", dropout).add("progress", progress);
  optstate::CheckpointDirectory directory(path, {.keep_last = 2});
  const optstate::Resumed resumed = directory.resume(checkpoint);
  for (const auto& skipped : resumed.skipped)
    std::cerr << "skipped: " << skipped.error.what() << '\n';
  if (resumed.step)
    std::cerr << "resumed from step " << *resumed.step << ": " << resumed.report << '\n';
  std::signal(SIGTERM, [](int) { preempted = 1; });

  while (progress.step < steps && preempted == 0) {
    const at::Tensor batch = next_batch(windows, progress);
    optimizer.zero_grad();
    const at::Tensor logits = model.forward(batch.slice(1, 0, kContext));
    const at::Tensor loss =
        torch::cross_entropy_loss(logits.flatten(0, 1), batch.slice(1, 1).flatten());
    loss.backward();
    optimizer.step();
    schedule.step();
    std::cout << ++progress.step << ' ' << std::hexfloat << loss.item<double>() << '\n'
              << std::flush;
    if (progress.step % 20 == 0) directory.save_async(progress.step, checkpoint);
  }
  directory.save(progress.step, checkpoint);
}

}  // namespace
}  // namespace demo

int main(int argc, char** argv) {
  try {
    demo::train({argv, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
