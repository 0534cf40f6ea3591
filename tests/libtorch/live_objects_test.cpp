// A load reaches the tensors that train, and leaves nothing to a default in silence.
#include <ATen/CPUGeneratorImpl.h>

#include "adaptive.hpp"
#include "support/support.hpp"

namespace optstate::test {

struct Scene {
  at::Tensor positions = at::ones({4, 3}).requires_grad_();
  at::Tensor colours = at::ones({4, 2});
};

namespace {

// Its colours are frozen until step 5.
struct SceneRun {
  SceneRun() { checkpoint.add("scene", scene).add("adam", handle).add("step", taken); }

  void train_until(std::int64_t last) {
    for (; taken < last; ++taken) {
      scene.colours.requires_grad_(taken >= 5);
      adam.zero_grad();
      (scene.positions.square().sum() + scene.colours.square().sum()).backward();
      adam.step();
    }
  }

  Scene scene;
  std::int64_t taken = 0;
  torch::optim::Adam adam{std::vector{scene.positions, scene.colours}, 0.1};
  Keyed handle = keyed(adam, {{"positions", scene.positions}, {"colours", scene.colours}});
  Checkpoint checkpoint;
};

struct AdaptiveOptimizer : Optimizer<adaptive::Adaptive> {
  using Optimizer::Optimizer;
  using Optimizer::state_of;
};

struct AdaptiveRun {
  explicit AdaptiveRun(const at::Tensor& values = at::ones({3, 5}))
      : weight(values.requires_grad_()) {}
  auto& state() { return optimizer.state_of(weight, 0); }

  at::Tensor weight;
  AdaptiveOptimizer optimizer{{weight}};
  Keyed handle = keyed(optimizer, {{"weight", weight}});
};

at::Tensor column_major() { return at::arange(15, at::kFloat).view({5, 3}).t(); }

struct DropoutRun {
  explicit DropoutRun(bool adds_generator, bool is_seeded = true) {
    static int runs = 0;
    torch::manual_seed(is_seeded ? 0 : ++runs);
    checkpoint.add("model", *model).add("optimizer", handle);
    torch::nn::init::normal_(model->weight);
    torch::nn::init::zeros_(model->bias);
    checkpoint.global_generators = false;
    if (adds_generator) checkpoint.add("dropout", generator);
  }

  void step() {
    adam.zero_grad();
    torch::dropout(model(at::ones({8, 3})), 0.5, true).sin().sum().backward();
    adam.step();
  }

  torch::nn::Linear model{3, 3};
  torch::optim::Adam adam{model->parameters()};
  Keyed handle = keyed(adam, model->named_parameters());
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  Checkpoint checkpoint;
};

}  // namespace

TEST_CASE("a struct's frozen tensor stays the optimizer's in every mode") {
  const TempDir dir;
  SceneRun unbroken;
  unbroken.train_until(GENERATE(3, 7));
  unbroken.checkpoint.save(dir / "run");
  unbroken.train_until(12);
  SceneRun resumed;
  resumed.checkpoint.load(dir / "run", {.mode = GENERATE(from_range(kAllModes))});
  resumed.train_until(12);
  CHECK(resumed.scene.colours.equal(unbroken.scene.colours));
}

TEST_CASE("state that is not laid out like its parameter keeps its layout") {
  const TempDir dir;
  AdaptiveRun source;
  source.state().m = column_major();
  source.state().basis = column_major();
  save(dir / "run", source.handle);
  AdaptiveRun target;
  if (GENERATE(false, true)) target.handle.init_state();
  load(dir / "run", target.handle);
  CHECK(target.state().m.strides() == column_major().strides());
  CHECK(target.state().basis.strides() == column_major().strides());
  CHECK(target.state().m.equal(column_major()));
}

TEST_CASE("state that is laid out like its parameter follows the live parameter") {
  const TempDir dir;
  AdaptiveRun source(column_major().detach());
  source.state().m = column_major();
  save(dir / "run", source.handle);
  AdaptiveRun target;
  load(dir / "run", target.handle);
  CHECK(target.state().m.is_contiguous());
  CHECK(target.state().m.equal(column_major()));
}

TEST_CASE("a group field starts at its init") {
  CHECK(AdaptiveRun().optimizer.options().d_max == 0.25);
}

TEST_CASE("a global field is taken from the groups, or its default is reported") {
  AdaptiveRun run;
  run.handle.init_state();
  StateDict saved = run.handle.state_dict();
  saved.global = {};
  CHECK_THAT(c10::Join("; ", run.handle.load_state_dict(saved).notes),
             ContainsSubstring("global: d is absent, and takes its default, 1e-06"));
  saved.groups[0].options["d"] = 0.5;
  run.handle.load_state_dict(saved);
  CHECK(run.handle.state_dict().global.at("d") == Value(0.5));
}

TEST_CASE("a save refuses an optimizer that holds a module's replaced parameter") {
  const TempDir dir;
  torch::nn::Sequential model(torch::nn::Linear(3, 3), torch::nn::Linear(3, 3));
  torch::optim::Adam adam(model->parameters());
  Keyed handle = keyed(adam, model->named_parameters());
  model->replace_module("1", torch::nn::Linear(3, 5));
  const Error error =
      error_of([&] { Checkpoint().add("model", *model).add("adam", handle).save(dir / "run"); });
  CHECK_THAT(error.what(), ContainsSubstring("1.weight: is no longer the tensor of that name"));
  CHECK(dir.files().empty());
}

TEST_CASE("schema_of names the kinds that exist") {
  CHECK(schema_of("adamw").kind() == "adamw");
  CHECK_THAT(error_of([] { schema_of("typo"); }).what(), ContainsSubstring("adamw"));
}

TEST_CASE("a rehearsal tells a complete checkpoint from an incomplete one and from noise") {
  int builds = 0;
  rehearse([&] { return ++builds, DropoutRun(true); });
  CHECK(builds == 2);
  const Error incomplete =
      error_of([] { rehearse([] { return std::make_unique<DropoutRun>(false); }); });
  CHECK(incomplete.code() == Code::diverged);
  CHECK_THAT(incomplete.what(), ContainsSubstring("incomplete"));
  CHECK_THAT(incomplete.what(), ContainsSubstring("generator"));
  CHECK_THAT(error_of([] { rehearse([] { return DropoutRun(false, false); }); }).what(),
             ContainsSubstring("not deterministic"));
}

}  // namespace optstate::test
