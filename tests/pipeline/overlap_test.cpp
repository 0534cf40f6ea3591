#include <future>

#include "support/factored_optimizer.hpp"
#include "support/support.hpp"

namespace optstate::test {
namespace {

// Large enough for its copy to outlast the start of a step.
struct NormedRun {
  NormedRun()
      : optimizer(make_keyed<torch::optim::AdamW>(model->named_parameters(),
                                                  torch::optim::AdamWOptions())) {
    model[0]->named_parameters()["bias"].requires_grad_(false);
    checkpoint.add("model", *model).add("optimizer", optimizer).add("seen", seen);
  }
  void forward_and_backward() {
    optimizer.zero_grad();
    model->forward(torch::randn({2, 1500})).square().sum().backward();
    seen.add_(1);
  }

  torch::nn::Sequential model{torch::nn::Linear(1500, 1500), torch::nn::BatchNorm1d(1500)};
  Keyed optimizer;
  at::Tensor seen = torch::zeros({2});
  Checkpoint checkpoint;
};

// Keeps later saves to the path from being written, though not from being copied.
struct Blocker {
  explicit Blocker(const std::filesystem::path& path, const Checkpoint& checkpoint)
      : save(checkpoint.save_async(path,
                                   {.progress = [opened = open.get_future().share()](auto, auto) {
                                     return opened.wait(), true;
                                   }})) {}
  std::promise<void> open;
  SaveHandle save;
};

TEST_CASE("an overlapped save holds the state of its call, though training goes on") {
  const TempDir dir;
  NormedRun run;
  CheckpointDirectory directory(dir / "runs");
  for (int step = 0; step < 3; ++step) {
    run.checkpoint.save(dir / "expected");
    directory.save_async(step, run.checkpoint, {.overlap = true});
    if (step < 2) run.forward_and_backward();
    run.optimizer.step();
    directory.wait();
    CHECK((read_file(directory.path_of(step)) == read_file(dir / "expected")));
  }
}

TEST_CASE("a schema's optimizer, and a load, wait for an overlapped copy") {
  const TempDir dir;
  const Named params = make_params({{"w", {2000, 2000}}});
  FactoredOptimizer optimizer(tensors_of(params));
  Keyed handle = keyed(optimizer, params);
  at::Tensor weight = params[0].second;
  Checkpoint checkpoint;
  checkpoint.add("optimizer", handle).add("weight", weight);
  checkpoint.save(dir / "first");
  train(optimizer, params, 0, 1);
  checkpoint.save(dir / "expected");
  Blocker earlier(dir / "run", checkpoint);
  SaveHandle save = checkpoint.save_async(dir / "run", {.overlap = true});
  GENERATE(false, true) ? (void)optimizer.step() : (void)checkpoint.load(dir / "first");
  earlier.open.set_value();
  save.wait();
  CHECK((read_file(dir / "run") == read_file(dir / "expected")));
}

TEST_CASE("a write outside a step waits for an overlapped copy, through any alias") {
  const TempDir dir;
  NormedRun run;
  const std::string extension = GENERATE("", ".pt");
  run.checkpoint.save(dir / ("expected" + extension));
  SaveHandle save = run.checkpoint.save_async(dir / ("run" + extension), {.overlap = true});
  const at::Tensor weight = run.model->named_parameters()["0.weight"];
  (GENERATE(false, true) ? weight.detach() : weight.variable_data())[-1].mul_(2);
  save.wait();
  CHECK((read_file(dir / ("run" + extension)) == read_file(dir / ("expected" + extension))));
}

}  // namespace
}  // namespace optstate::test
