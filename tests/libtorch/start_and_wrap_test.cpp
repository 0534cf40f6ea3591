// The hooks of Optimizer<S>, and wrappers.
#include "../../examples/optimizers/lookahead.hpp"
#include "started.hpp"
#include "support/support.hpp"

namespace optstate::test {
namespace {

using tests::started::Started;

struct Noisy : Optimizer<Started> {
  using Optimizer::Optimizer;
  void begin_group(Group& group) override { ++group.steps; }
  void initialize(const at::Tensor& /*param*/, const Group& group, State& state) override {
    state.noise.fill_(group.steps + 10);
    if (state.late_noise.defined()) state.late_noise.fill_(group.steps + 20);
  }
  void update(const at::Tensor& /*param*/, const Group& /*group*/, State& /*state*/) override {}
};

struct Forgetful : Optimizer<Started> {};
static_assert(std::is_abstract_v<Forgetful>);

void step_with_gradients(torch::optim::Optimizer& optimizer, const Named& params, int steps = 1) {
  for (int i = 0; i < steps; ++i) {
    for (const auto& [name, param] : params) param.mutable_grad() = param.detach().sin();
    optimizer.step();
  }
}

TEST_CASE("state starts from other tensors, from the identity, and in initialize()") {
  const Named params = make_params({{"head.weight", {2, 3}}, {"fc.weight", {2, 3}}});
  Noisy optimizer(params);
  step_with_gradients(optimizer, params, 2);
  optimizer.options().late = true;
  step_with_gradients(optimizer, params);
  const auto typed = snapshot<Started>(keyed(optimizer, params));
  const Started::State& head = typed.state.at("head.weight");
  const at::Tensor param = params[0].second.detach();
  CHECK(typed.groups[0].options.steps == 3);
  CHECK(head.less.equal((2 * param) - param.clamp_min(0.5)));
  CHECK_FALSE(head.factors[0].defined());
  CHECK(Value(head.factors[1]) == Value(3 * torch::eye(3, at::kDouble)));
  CHECK(head.noise.equal(torch::full({2, 3}, 11.0)));
  CHECK(head.late_noise.equal(torch::full({2, 3}, 23.0)));
  CHECK(head.head == 6);
  CHECK_FALSE(typed.state.at("fc.weight").head);

  Noisy unstepped(params);
  Keyed handle = keyed(unstepped, params);
  handle.init_state();
  CHECK(snapshot<Started>(handle).state.at("fc.weight").noise.equal(torch::full({2, 3}, 10.0)));
  const at::Tensor longer = torch::ones({3, 3}).requires_grad_();
  CHECK_THAT(
      error_of([&] { handle.replace("fc.weight", longer, torch::tensor({0, 1, -1})); }).what(),
      ContainsSubstring("cannot get fresh rows"));

  std::stringstream archive;
  torch::save(optimizer, archive);
  torch::load(unstepped, archive);
  CHECK(frozen(handle) == frozen(keyed(optimizer, params)));
}

TEST_CASE("a parameter that does not suit the schema is refused by name") {
  const Named unfit = make_params({{"fc.bias", {3}}, {"norm.weight", {3}}});
  CHECK(
      lines_of(error_of([&] { const Noisy optimizer(unfit); })) ==
      Names{
          "norm.weight: is float32[3], but started needs param.ndim == 2 or 'bias' in param.name"});

  const Named params = make_params({{"head.weight", {1, 3}}});
  Noisy named(params);
  CHECK_THAT(error_of([&] { step_with_gradients(named, params); }).what(),
             ContainsSubstring("head.weight: head has a rule"));
  Noisy nameless(tensors_of(params));
  CHECK_THAT(error_of([&] { step_with_gradients(nameless, params); }).what(),
             ContainsSubstring("params[0] has no name"));
}

struct Wrapped {
  explicit Wrapped(Named named)
      : params(std::move(named)),
        optimizer(std::make_unique<torch::optim::AdamW>(tensors_of(params), 0.1)),
        handle(keyed(optimizer, params)) {
    optimizer.global().k = 3;
  }
  Named params;
  examples::Lookahead optimizer;
  Keyed handle;
};

TEST_CASE("a wrapper resumes exactly with the optimizer inside it, in every format") {
  const TempDir dir;
  const std::string file = GENERATE("run.optstate", "run.pt", "run.safetensors");
  Wrapped source(make_params({{"a", {2, 3}}, {"b", {4}}}));
  source.optimizer.param_groups()[0].options().set_lr(0.2);
  CHECK(source.optimizer.inner().param_groups()[0].options().get_lr() == 0.2);
  step_with_gradients(source.optimizer, source.params, 4);
  save(dir / file, source.handle);
  Wrapped target(reversed_copy(source.params));
  const LoadReport report = load(dir / file, target.handle);
  CHECK(report.loaded.size() == 2);
  CHECK(report.changed.size() == 2);  // lr and counter
  step_with_gradients(source.optimizer, source.params, 4);
  step_with_gradients(target.optimizer, target.params, 4);
  CHECK(target.params[0].second.equal(source.params[1].second));
  CHECK(target.params[1].second.equal(source.params[0].second));

  examples::Lookahead other(std::make_unique<torch::optim::SGD>(tensors_of(source.params), 0.1));
  Keyed handle = keyed(other, source.params);
  const Value before = frozen(handle);
  CHECK(error_of([&] { load(dir / file, handle); }).code() == Code::wrong_optimizer);
  CHECK(frozen(handle) == before);
}

TEST_CASE("a wrapper's handle changes both optimizers") {
  Wrapped run(make_params({{"a", {2, 3}}}));
  const Named more = make_params({{"b", {4}}});
  run.handle.add_param_group({{"b"}, {{"lr", 0.5}, {"counter", 1}}}, more);
  CHECK(run.optimizer.param_groups()[1].options().get_lr() == 0.5);
  CHECK(run.optimizer.options(1).counter == 1);
  step_with_gradients(run.optimizer, more);
  run.handle.replace("b", torch::ones({2}).requires_grad_(), torch::tensor({3, 0}));
  CHECK(run.optimizer.inner().param_groups()[1].params()[0].size(0) == 2);
  CHECK(run.handle.state_dict().params.at("b").state.at("slow_params").as<at::Tensor>().size(0) ==
        2);

  run.optimizer.inner().add_param_group(tensors_of(make_params({{"c", {1}}})));
  CHECK_THAT(error_of([&] { run.optimizer.step(); }).what(),
             ContainsSubstring("add each group to both"));
}

}  // namespace
}  // namespace optstate::test
