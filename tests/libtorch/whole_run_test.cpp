// A stock optimizer in a Checkpoint, with nothing else to remember.
#include <ATen/CPUGeneratorImpl.h>

#include "support/support.hpp"

namespace optstate::test {
namespace {

struct ShortRun {
  ShortRun() {
    checkpoint.add("optimizer", optimizer).add("model", *model).add("batches", batches);
  }

  // It steps after every third batch.
  Value train(int count) {
    for (int i = 0; i < count; ++i) {
      if (batches % 3 == 0) optimizer.zero_grad();
      model->forward(torch::randn({2, 64})).square().mean().backward();
      if (++batches % 3 == 0) optimizer.step();
    }
    List weights;
    for (const at::Tensor& each : model->parameters()) weights.emplace_back(each.detach().clone());
    return weights;
  }

  torch::nn::Sequential model{torch::nn::Linear(64, 64), torch::nn::Dropout(0.5)};
  torch::optim::AdamW optimizer{model->parameters()};
  std::int64_t batches = 0;
  Checkpoint checkpoint;
};

TEST_CASE("A stock optimizer resumes with its names, the generator and unused gradients") {
  const TempDir dir;
  const int before = GENERATE(3, 4);
  ShortRun live;
  live.train(before);
  live.checkpoint.save(dir / "run");
  const Value expected = live.train(7);

  const Map saved = read(dir / "run").as<Map>();
  CHECK(saved.contains("optstate_gradients.optimizer") == (before == 4));
  CHECK(saved.at("optimizer")
            .as<Map>()
            .at("param_groups")
            .as<List>()[0]
            .as<Map>()
            .at("param_names") == Value(List{"0.weight", "0.bias"}));
  ShortRun fresh;
  for (ShortRun* run : {&fresh, &live}) {
    run->checkpoint.load(dir / "run");
    run->checkpoint.save(dir / "again");
    run->checkpoint.load(dir / "again");
    CHECK(run->train(7) == expected);
  }
}

TEST_CASE("The global generators can be left out and left alone") {
  const TempDir dir;
  ShortRun run;
  run.checkpoint.save(dir / "with");
  const Value drawn = torch::rand({4});
  run.checkpoint.load_entry(dir / "with", "optimizer");
  CHECK(Value(torch::rand({4})) != drawn);
  run.checkpoint.global_generators = false;
  run.checkpoint.load(dir / "with");
  CHECK(Value(torch::rand({4})) != drawn);
  run.checkpoint.save(dir / "without");
  CHECK_FALSE(read(dir / "without").as<Map>().contains("optstate_random"));
}

TEST_CASE("Options that are given to add apply to that entry, and skip leaves one out") {
  const TempDir dir;
  ShortRun run;
  run.train(3);
  run.checkpoint.save(dir / "run");
  run.batches = 9;
  int added = 1;
  run.checkpoint.add("added", added, {.allow_missing = true});
  CHECK(run.checkpoint.load(dir / "run", {.skip = {"batches"}}).missing == Names{"added"});
  CHECK(run.batches == 9);
  run.checkpoint.add("strict", added);
  CHECK(lines_of(error_of([&] { run.checkpoint.load(dir / "run"); })) ==
        Names{"strict: not in the file"});
  CHECK(error_of([&] { run.checkpoint.add("x", added, {.dry_run = true}); }).code() == Code::usage);
}

TEST_CASE("A resume from an empty directory refuses what a later one would") {
  const TempDir dir;
  ShortRun run;
  CheckpointDirectory directory(dir / "runs");
  CHECK_FALSE(directory.resume(run.checkpoint));
  CHECK_THROWS_WITH(
      directory.resume(run.checkpoint, {.policies = {{"rl", OptionPolicy::keep_live}}}),
      ContainsSubstring("policy for 'rl'"));
  Checkpoint nameless;
  nameless.add("optimizer", run.optimizer);
  CHECK_THROWS_WITH(directory.resume(nameless), ContainsSubstring("have no names"));
}

}  // namespace
}  // namespace optstate::test
