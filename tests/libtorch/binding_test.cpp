// Optimizer classes that were written without optstate, and are bound to a schema.
#include "support/factored_optimizer.hpp"
#include "support/support.hpp"

namespace optstate::test {
namespace {

// Written as libtorch's documentation suggests, with no knowledge of optstate.
struct LegacyOptions : torch::optim::OptimizerCloneableOptions<LegacyOptions> {
  explicit LegacyOptions(double initial = 0) : rate(initial) {}
  void serialize(torch::serialize::OutputArchive& archive) const override {
    archive.write(rate_key, c10::IValue(rate));
    archive.write("beta1", c10::IValue(beta1()));
    archive.write("beta2", c10::IValue(static_cast<double>(beta2)));
  }
  void serialize(torch::serialize::InputArchive& /*archive*/) override {}
  double get_lr() const override { return rate; }
  void set_lr(double lr) override { rate = lr <= 1 ? lr : throw std::domain_error("too fast"); }
  double rate;
  float beta2 = 0.5;
  std::string rate_key = "lr";
  TORCH_ARG(double, beta1) = 0.9;
};

struct LegacyState : torch::optim::OptimizerCloneableParamState<LegacyState> {
  void serialize(torch::serialize::OutputArchive& archive) const override {
    archive.write("step", c10::IValue(step));
    archive.write("exp_avg", c10::IValue(momentum));
    archive.write("exp_avg_sq", c10::IValue(variance()));
  }
  void serialize(torch::serialize::InputArchive& /*archive*/) override {}
  int step = 0;
  at::Tensor momentum;
  at::Tensor row_var;
  TORCH_ARG(at::Tensor, variance);
};

struct Legacy : torch::optim::Optimizer {
  Legacy(std::vector<at::Tensor> params, const LegacyOptions& options)
      : Optimizer(std::move(params), std::make_unique<LegacyOptions>(options)) {}

  at::Tensor step(LossClosure /*closure*/) override {
    const at::NoGradGuard no_grad;
    const auto& options = static_cast<LegacyOptions&>(param_groups_[0].options());
    for (const at::Tensor& p : param_groups_[0].params()) {
      auto& slot = state_[p.unsafeGetTensorImpl()];
      if (slot == nullptr) slot = std::make_unique<LegacyState>();
      auto& state = static_cast<LegacyState&>(*slot);
      if (state.step++ == 0) state.variance(torch::ones_like(p)).momentum = torch::zeros_like(p);
      p.addcdiv_(state.momentum.lerp_(p.grad(), options.beta1()),
                 state.variance().lerp_(p.grad().square(), options.beta2),
                 -options.rate / state.step);
    }
    return {};
  }

  void save(torch::serialize::OutputArchive& archive) const override {
    torch::optim::serialize<LegacyState, LegacyOptions>(archive, *this);
  }
};

Binding legacy_binding() {
  return bind<Factored, Legacy, LegacyOptions, LegacyState>(
      bind_option<"lr">(&LegacyOptions::rate),
      bind_option<"beta1">([](LegacyOptions& o) -> auto& { return o.beta1(); }),
      bind_option<"beta2">(&LegacyOptions::beta2), bind_state<"exp_avg">(&LegacyState::momentum));
}

TEST_CASE("a hand-written optimizer is bound without editing it, and resumes exactly") {
  const TempDir dir;
  const Named params = make_params({{"a", {5}}, {"b", {5}}});
  Legacy source(tensors_of(params), LegacyOptions(0.1).beta1(0.3));
  train(source, params, 0, 3);
  const bool from_archive = GENERATE(false, true);
  if (from_archive) {
    torch::save(source, (dir / "run").string());
  } else {
    save(dir / "run", keyed(source, params, legacy_binding()));
  }
  const Named others = reversed_copy(params);
  Legacy legacy(tensors_of(others), LegacyOptions(9));
  torch::optim::Optimizer& target = legacy;
  CHECK(error_of([&] { keyed(target, others); }).code() == Code::unsupported);
  Keyed handle = keyed(target, others, legacy_binding());
  load(dir / "run", handle, {.names = {"a", "b"}});
  train(source, params, 3, 6);
  train(target, others, 3, 6);
  CHECK(weights_of(others) == weights_of(params));

  StateDict state = handle.state_dict();
  state.params.at("a").state["step"] = std::int64_t{1} << 40U;
  CHECK(error_of([&] { handle.load_state_dict(state); }).code() == Code::bad_value);
}

TEST_CASE("a getter and a setter bind a field, and a setter that throws refuses the load") {
  const TempDir dir;
  const Binding binding = bind<Factored, Legacy, LegacyOptions, LegacyState>(
      bind_option<"lr">(&LegacyOptions::get_lr, &LegacyOptions::set_lr),
      bind_option<"beta1">([](const LegacyOptions& o) { return o.beta1(); },
                           [](LegacyOptions& o, double beta) { o.beta1(beta); }),
      bind_option<"beta2">(&LegacyOptions::beta2),
      bind_state<"exp_avg">(
          [](const LegacyState& s) -> const at::Tensor& { return s.momentum; },
          [](LegacyState& s, at::Tensor value) { s.momentum = std::move(value); }));
  const Named params = make_params({{"a", {5}}});
  Legacy source(tensors_of(params), LegacyOptions(0.1).beta1(0.3));
  train(source, params, 0, 3);
  save(dir / "run", keyed(source, params, binding));
  const Named others = reversed_copy(params);
  Legacy target(tensors_of(others), LegacyOptions(0.7));
  Keyed handle = keyed(target, others, binding);
  load(dir / "run", handle);
  train(source, params, 3, 6);
  train(target, others, 3, 6);
  CHECK(weights_of(others) == weights_of(params));

  const Value before = frozen(handle);
  StateDict state = handle.state_dict();
  state.groups[0].options["lr"] = 2.0;
  CHECK_THAT(error_of([&] { handle.load_state_dict(state); }).what(),
             ContainsSubstring("lr is refused by its setter: too fast"));
  CHECK(frozen(handle) == before);
}

TEST_CASE("an archive's unknown option never gives way to a default") {
  const TempDir dir;
  const Named params = make_params({{"a", {5}}});
  LegacyOptions options(0.1);
  options.rate_key = "learning_rate";
  Legacy legacy(tensors_of(params), options);
  torch::save(legacy, (dir / "run").string());
  Keyed handle = keyed(legacy, params, legacy_binding());
  CHECK_THAT(error_of([&] { load(dir / "run", handle, {.by_position = true}); }).what(),
             ContainsSubstring("add was: \"learning_rate\""));
}

TEST_CASE("a subclass of a libtorch optimizer is refused unless its schema is named") {
  struct Clipped : torch::optim::AdamW {
    using AdamW::AdamW;
  };
  const Named params = small_params();
  Clipped clipped(tensors_of(params));
  CHECK_THAT(error_of([&] { keyed(clipped, params); }).what(),
             ContainsSubstring("may hold more state"));
  CHECK(keyed(clipped, params, *find_schema("adamw")).state_dict().kind == "adamw");
  CHECK_THROWS_AS(keyed(clipped, params, *find_schema("adam")), Error);
  CHECK_THROWS_AS(keyed(clipped, params, legacy_binding()), Error);
}

}  // namespace
}  // namespace optstate::test
