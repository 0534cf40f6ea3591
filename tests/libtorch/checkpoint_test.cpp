#include <ATen/CPUGeneratorImpl.h>

#include <random>

#include "support/support.hpp"

namespace optstate::test {

// PFR names fields only of types with external linkage.
enum class Phase : std::uint8_t { warmup, main };
struct Best {
  double loss = 0;
  at::Tensor weights;
};
struct RunProgress {
  std::int64_t step = 0;
  std::uint64_t seed = 0;
  Phase phase = Phase::warmup;
  std::optional<Best> best;
  std::vector<float> history;
  std::vector<bool> flags;
  std::map<std::string, std::array<int, 2>> counts;
  std::mt19937 shuffler;
};
struct OldProgress {
  std::int64_t step = 0;
  int retired = 0;
};
struct NewProgress {
  std::int8_t step = 0;
  std::string added = "kept";
};

namespace {

torch::nn::Sequential make_model(std::uint64_t seed) {
  torch::manual_seed(seed);
  return torch::nn::Sequential(torch::nn::Linear(3, 4), torch::nn::BatchNorm1d(4),
                               torch::nn::Dropout(0.5), torch::nn::Linear(4, 1));
}

struct WholeRun {
  explicit WholeRun(std::uint64_t seed) : model(make_model(seed)) {
    checkpoint.add("model", *model)
        .add("optimizer", optimizer)
        .add("progress", progress)
        .add("rng", rng)
        .add("decay", decay)
        .add("plateau", plateau);
  }

  std::vector<float> run_until(std::int64_t last) {
    for (; progress.step < last; ++progress.step) {
      optimizer.zero_grad();
      const at::Tensor loss =
          model->forward(torch::randn({8, 3}) + static_cast<double>(progress.shuffler() % 3))
              .square()
              .mean();
      loss.backward();
      optimizer.step();
      decay.step();
      progress.history.push_back(loss.item<float>());
      plateau.step(progress.history.back());
    }
    return progress.history;
  }

  torch::nn::Sequential model;
  torch::optim::AdamW adamw{model->parameters(), 0.1};
  Keyed optimizer = keyed(adamw, model->named_parameters());
  torch::optim::StepLR decay{adamw, 3, 0.9};
  ReduceLROnPlateauScheduler plateau{adamw, ReduceLROnPlateauScheduler::min, 0.5, 1};
  at::Generator rng = at::detail::getDefaultCPUGenerator();
  RunProgress progress;
  Checkpoint checkpoint;
};

TEST_CASE("a whole run resumes exactly") {
  const TempDir dir;
  const std::string file = GENERATE("run.optstate", "run.pt", "run.safetensors");
  WholeRun source(1);
  source.run_until(7);
  source.progress.seed = UINT64_MAX;
  source.progress.phase = Phase::main;
  source.progress.best = {0.5, torch::arange(3)};
  source.progress.flags = {true, false};
  source.progress.counts = {{"a", {1, 2}}};
  source.checkpoint.save(dir / file);
  const std::vector<float> expected = source.run_until(20);

  WholeRun target(2);
  target.run_until(GENERATE(0, 7));
  const at::Tensor weight = target.model->parameters()[0];
  const void* const address = weight.data_ptr();
  target.checkpoint.load(dir / file, {.mode = GENERATE(from_range(kAllModes))});
  CHECK(weight.data_ptr() == address);
  CHECK(target.run_until(20) == expected);
  CHECK(target.model->buffers()[0].equal(source.model->buffers()[0]));
  CHECK(detail::capture(target.progress) == detail::capture(source.progress));
}

TEST_CASE("entries load all or nothing, or singly without reading the others") {
  const TempDir dir;
  WholeRun source(1);
  source.run_until(3);
  source.checkpoint.save(dir / "run");
  std::string bytes = read_file(dir / "run");
  const at::Tensor moment =
      source.optimizer.state_dict().params.at("0.weight").state.at("exp_avg").as<at::Tensor>();
  bytes[bytes.find(std::string(static_cast<const char*>(moment.data_ptr()), moment.nbytes()))] ^= 1;
  write_file(dir / "run", bytes);

  WholeRun target(2);
  target.run_until(1);
  target.checkpoint.save(dir / "before");
  CHECK(error_of([&] { target.checkpoint.load(dir / "run"); }).problems()[0].entry == "optimizer");
  target.checkpoint.save(dir / "after");
  CHECK(read_file(dir / "after") == read_file(dir / "before"));
  target.checkpoint.load_entry(dir / "run", "model");
  CHECK(target.model->parameters()[0].equal(source.model->parameters()[0]));
  CHECK(target.progress.step == 1);
}

TEST_CASE("a struct's fields and a checkpoint's entries follow the policies") {
  const TempDir dir;
  OldProgress old{.step = 300};
  int other = 1;
  Checkpoint().add("progress", old).add("other", other).save(dir / "run");
  NewProgress progress;
  Checkpoint checkpoint;
  checkpoint.add("progress", progress);
  CHECK(lines_of(error_of([&] { checkpoint.load(dir / "run"); })) ==
        Names{"progress: added: not in the file",
              "progress: retired: in the file, but not in the struct",
              "progress: step: is 300, expected -128 to 127",
              "other: in the file, but not in the checkpoint"});
  old.step = 5;
  Checkpoint().add("progress", old).add("other", other).save(dir / "run");
  const LoadReport report =
      checkpoint.load(dir / "run", {.allow_missing = true, .allow_unexpected = true});
  CHECK(progress.step == 5);
  CHECK(progress.added == "kept");
  CHECK(report.unexpected == Names{"progress/retired", "other"});
  CHECK(error_of([&] { checkpoint.add("progress", other); }).code() == Code::usage);
}

TEST_CASE("tied module weights are stored once, and untied ones are not forced on them") {
  const TempDir dir;
  const auto pair_of = [](bool tied) {
    torch::nn::Module module;
    const at::Tensor first = module.register_parameter("a", torch::randn({100'000}));
    module.register_parameter("b", tied ? first : torch::randn({100'000}));
    return module;
  };
  torch::nn::Module tied = pair_of(true);
  torch::nn::Module untied = pair_of(false);
  Checkpoint().add("m", untied).save(dir / "untied");
  CHECK(error_of([&] { Checkpoint().add("m", tied).load(dir / "untied"); }).code() ==
        Code::ambiguous);
  Checkpoint().add("m", tied).save(dir / "tied");
  CHECK(std::filesystem::file_size(dir / "tied") < 500'000);
  Checkpoint().add("m", untied).load(dir / "tied");
  CHECK(untied.parameters()[1].equal(tied.parameters()[0]));
}

TEST_CASE("a rebuilt container keeps trained tensors and generators, and a refusal spares them") {
  const TempDir dir;
  std::map<std::string, at::Tensor> saved = {{"w", torch::ones({2})}};
  std::vector<at::Generator> one = {at::detail::createCPUGenerator(1)};
  Checkpoint().add("rngs", one).add("params", saved).save(dir / "run");
  const Named params = make_params({{"w", {2}}, {"added", {2}}});
  std::map<std::string, at::Tensor> live(params.begin(), params.end());
  const at::Generator held = at::detail::createCPUGenerator(2);
  std::vector<at::Generator> two = {held, held.clone()};
  Checkpoint checkpoint;
  checkpoint.add("rngs", two).add("params", live);
  CHECK(lines_of(error_of([&] { checkpoint.load(dir / "run"); })) ==
        Names{"params: added: not in the file"});
  CHECK(held.current_seed() == 2);
  checkpoint.load(dir / "run", {.allow_missing = true});
  CHECK(held.current_seed() == 1);
  CHECK(live.at("added").is_same(params[1].second));
  CHECK(params[0].second.equal(saved.at("w")));
  two.clear();
  CHECK_THAT(error_of([&] { checkpoint.load_entry(dir / "run", "rngs"); }).what(),
             ContainsSubstring("undefined at::Generator"));
}

TEST_CASE("aliases stay one tensor only if their saved values agree") {
  const TempDir dir;
  std::vector<at::Tensor> saved = {torch::ones({2, 2}), torch::zeros({4})};
  Checkpoint().add("t", saved).save(dir / "run");
  const at::Tensor base = torch::full({2, 2}, 7.0);
  std::vector<at::Tensor> live = {base, base.view(-1)};
  CHECK(error_of([&] {
          Checkpoint().add("t", live).load(dir / "run", {.mode = LoadMode::in_place});
        }).code() == Code::ambiguous);
  Checkpoint().add("t", live).load(dir / "run");
  CHECK(live[0].equal(saved[0]));
  CHECK(live[1].equal(saved[1]));
  saved[1].fill_(1);
  Checkpoint().add("t", saved).save(dir / "run");
  live = {base, base.view(-1)};
  Checkpoint().add("t", live).load(dir / "run", {.mode = LoadMode::in_place});
  CHECK(base.equal(saved[0]));
}

TEST_CASE("a random engine of another kind is refused") {
  const TempDir dir;
  std::mt19937 large(1);
  std::minstd_rand small(2);
  Checkpoint().add("rng", large).save(dir / "run");
  CHECK(lines_of(error_of([&] { Checkpoint().add("rng", small).load(dir / "run"); })) ==
        Names{"rng: is the state of another kind of random engine"});
}

TEST_CASE("the plateau scheduler follows libtorch's") {
  Trainer ours;
  Trainer theirs;
  using Theirs = torch::optim::ReduceLROnPlateauScheduler;
  ReduceLROnPlateauScheduler our_schedule(ours.optimizer, ReduceLROnPlateauScheduler::min, 0.7F, 2,
                                          0.05, ReduceLROnPlateauScheduler::rel, 1, {1e-4F});
  Theirs their_schedule(theirs.optimizer, Theirs::min, 0.7F, 2, 0.05, Theirs::rel, 1, {1e-4F});
  torch::manual_seed(3);
  for (int epoch = 0; epoch < 60; ++epoch) {
    const auto metric = torch::rand({}).item<float>();
    our_schedule.step(metric);
    their_schedule.step(metric);
    REQUIRE(frozen(ours.handle) == frozen(theirs.handle));
  }
  CHECK(ours.optimizer.param_groups()[0].options().get_lr() == 1e-4F);
}

}  // namespace
}  // namespace optstate::test
