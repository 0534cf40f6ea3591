// Objects that were moved, replaced or destroyed. `./dev sanitize` shows that none is read.
#include "adaptive.hpp"
#include "support/support.hpp"

namespace optstate::test {
namespace {

struct Agent {
  Agent() { checkpoint.add("step", step); }
  std::int64_t step = 0;
  Checkpoint checkpoint;
};

// Neither a save nor a load goes ahead, and the file stays as it was.
void check_refused(Checkpoint& checkpoint, const std::string& line) {
  const TempDir dir;
  write(dir / "run", Map{{"old", 1}});
  for (const Error& error : {error_of([&] { checkpoint.save(dir / "run"); }),
                             error_of([&] { checkpoint.save_async(dir / "run").wait(); }),
                             error_of([&] { checkpoint.load(dir / "run"); })}) {
    CHECK(error.code() == Code::usage);
    CHECK_THAT(error.what(), ContainsSubstring(line));
  }
  CHECK(read(dir / "run") == Value(Map{{"old", 1}}));
}

Value saved_from(const Checkpoint& checkpoint, const std::string& key) {
  const TempDir dir;
  checkpoint.save(dir / "run");
  return read(dir / "run", {.key = key});
}

at::Tensor saved_weight(const Checkpoint& checkpoint) {
  return saved_from(checkpoint, "model").as<Map>().at("weight").as<at::Tensor>();
}

TEST_CASE("a struct with a checkpoint can be neither copied nor moved") {
  STATIC_REQUIRE(!std::is_copy_constructible_v<Agent>);
  STATIC_REQUIRE(!std::is_move_constructible_v<Agent>);
  STATIC_REQUIRE(!std::is_move_assignable_v<Agent>);
}

TEST_CASE("a chain of add() on a temporary checkpoint can be kept") {
  int first = 1;
  int second = 2;
  const auto checkpoint = Checkpoint().add("first", first).add("second", second);
  first = 3;
  CHECK(saved_from(checkpoint, "") == Value(Map{{"first", 3}, {"second", 2}}));
}

TEST_CASE("a checkpoint follows a holder or pointer that is given another module") {
  const auto check = [](auto model) {
    Checkpoint checkpoint;
    checkpoint.add("model", model);
    const auto old = GENERATE(true, false) ? model : nullptr;
    const torch::nn::Linear next(2, 3);
    model = next.ptr();
    CHECK(saved_weight(checkpoint).equal(next->weight));
    const auto taken = std::move(model);
    check_refused(checkpoint, "model: is an empty holder or pointer");
  };
  check(torch::nn::Linear(2, 2));
  check(std::shared_ptr<torch::nn::Module>(torch::nn::Linear(2, 2).ptr()));
}

TEST_CASE("a checkpoint follows a vector of modules that grows or is moved from") {
  std::vector<torch::nn::Sequential> stages(1);
  auto checkpoint = Checkpoint().add("model", stages);
  stages.resize(50);
  stages.back()->push_back("last", torch::nn::Linear(2, 2));
  CHECK(saved_from(checkpoint, "model").as<Map>().contains("last.weight"));
  const auto taken = std::move(stages);
  check_refused(checkpoint, "model: is an empty list");
}

TEST_CASE("a module that was added through its holder and then destroyed is refused") {
  torch::nn::Linear model(2, 2);
  Checkpoint checkpoint;
  checkpoint.add("model", *model);
  model = torch::nn::Linear(2, 2);
  check_refused(checkpoint, "model: was destroyed");
}

TEST_CASE("a checkpoint takes over a temporary holder or handle") {
  Trainer trainer(small_params(), 1);
  Checkpoint checkpoint;
  checkpoint.add("model", torch::nn::Linear(2, 5));
  CHECK(saved_weight(checkpoint).size(0) == 5);
  const auto other = Checkpoint().add("adam", keyed(trainer.optimizer, trainer.params));
  CHECK(saved_from(other, "adam") == saved_from(Checkpoint().add("adam", trainer.handle), "adam"));
}

TEST_CASE("a Keyed that was moved from or destroyed is refused") {
  Trainer trainer;
  auto handle = std::make_unique<Keyed>(keyed(trainer.optimizer, trainer.params));
  Checkpoint checkpoint;
  checkpoint.add("adam", *handle);
  Combined all;
  all.add("adam", std::move(*handle));
  check_refused(checkpoint, "adam: the optimizer was moved from");
  CHECK(error_of([&] { handle->step(); }).code() == Code::usage);
  CHECK(error_of([&] { save("unused", *handle); }).code() == Code::usage);
  CHECK(error_of([&] { all.add("again", std::move(*handle)); }).code() == Code::usage);
  *handle = keyed(trainer.optimizer, trainer.params);
  CHECK(saved_from(checkpoint, "adam").as<Map>().contains("param_groups"));
  handle.reset();
  check_refused(checkpoint, "adam: was destroyed");
}

TEST_CASE("a Combined that was moved from or destroyed is refused") {
  Trainer trainer;
  auto all = std::make_unique<Combined>();
  all->add("adam", std::move(trainer.handle));
  Checkpoint checkpoint;
  checkpoint.add("all", *all);
  const Combined taken = std::move(*all);
  check_refused(checkpoint, "all: the optimizers were moved from");
  all.reset();
  check_refused(checkpoint, "all: was destroyed");
}

TEST_CASE("an optimizer that was moved from or destroyed is refused") {
  const auto check = []<class OptimizerClass>(std::type_identity<OptimizerClass>) {
    torch::nn::Linear model(2, 2);
    auto optimizer = std::make_unique<OptimizerClass>(model->parameters());
    Keyed handle = keyed(*optimizer, model->named_parameters());
    auto bare = Checkpoint().add("model", model).add("optimizer", *optimizer);
    auto by_handle = Checkpoint().add("optimizer", handle);
    {
      const OptimizerClass taken = std::move(*optimizer);
      check_refused(bare, "optimizer: the optimizer was moved from");
      check_refused(by_handle, "optimizer: the optimizer was moved from");
    }
    optimizer.reset();
    check_refused(bare, "optimizer: was destroyed");
    check_refused(by_handle, "optimizer: the optimizer was destroyed");
    CHECK(error_of([&] { handle.step(); }).code() == Code::usage);
  };
  check(std::type_identity<torch::optim::Adam>());
  check(std::type_identity<torch::optim::LBFGS>());
  check(std::type_identity<Optimizer<adaptive::Adaptive>>());
}

TEST_CASE("a checkpoint follows a pointer that is given another optimizer") {
  torch::nn::Linear model(2, 2);
  std::unique_ptr<torch::optim::Optimizer> optimizer =
      std::make_unique<torch::optim::Adam>(model->parameters());
  const auto checkpoint = Checkpoint().add("model", model).add("optimizer", optimizer);
  optimizer.reset();  // So that the next may get its address.
  optimizer = std::make_unique<torch::optim::SGD>(model->parameters(), 0.25);
  const Map group = saved_from(checkpoint, "optimizer.param_groups.0").as<Map>();
  CHECK(group.at("lr") == Value(0.25));
  CHECK(group.contains("momentum"));
}

TEST_CASE("a directory that was moved from is refused, and ranks stay usable") {
  const TempDir dir;
  auto runs = std::make_unique<CheckpointDirectory>(dir / "runs");
  const CheckpointDirectory taken = std::move(*runs);
  CHECK(error_of([&] { runs->save(1, Agent().checkpoint); }).code() == Code::usage);
  const auto ranks = std::make_unique<Ranks>(Ranks::from_environment());
  const Ranks other = std::move(*ranks);  // NOLINT(performance-move-const-arg)
  CHECK(ranks->size() == 1);
}

TEST_CASE("a background save does not read a vector after it has returned") {
  const TempDir dir;
  Trainer trainer(small_params(), 1);
  std::vector<float> numbers(100'000, 1);
  std::set<int> seen = {3, 4};
  const auto run = Checkpoint().add("adam", trainer.handle).add("all", numbers).add("seen", seen);
  SaveHandle pending = run.save_async(dir / "run", {.overlap = GENERATE(false, true)});
  numbers = std::vector<float>();
  pending.wait();
  CHECK(read(dir / "run", {.key = "all"}) == Value(at::ones({100'000})));
  CHECK(read(dir / "run", {.key = "seen"}) == Value(torch::tensor({3, 4}, at::kInt)));
}

}  // namespace
}  // namespace optstate::test
