// A Checkpoint keeps its last file's plan. tests/python/test_kept_plan.py has more kinds of change.
#include "pipeline/save/kept_plan.hpp"

#include "pipeline/run.hpp"
#include "support/support.hpp"

namespace optstate::test {
namespace {

struct Resaved : Trainer<> {
  Resaved() : Trainer(make_params({{"a", {4, 4}}, {"b", {4, 4}}, {"c", {4, 4}}}), 1) {
    kept.add("optimizer", handle);
  }

  torch::optim::AdamWParamState& last() {
    return dynamic_cast<torch::optim::AdamWParamState&>(
        *optimizer.state().at(param(params, "c").unsafeGetTensorImpl()));
  }
  torch::optim::AdamWOptions& options() {
    return dynamic_cast<torch::optim::AdamWOptions&>(optimizer.param_groups()[0].options());
  }

  // The file, or the error.
  std::string outcome_of(const Checkpoint& checkpoint) const {
    try {
      checkpoint.save(dir / "run");
    } catch (const Error& error) {
      return error.what();
    }
    return read_file(dir / "run");
  }
  std::size_t reuses() const { return detail::Access::run(kept).kept_plan->reuses(); }

  TempDir dir;
  Checkpoint kept;
};

TEST_CASE("A second save gives the file or the error that a fresh Checkpoint gives") {
  using Change = void (*)(Resaved&);
  const auto [name, is_reused, expected, change] =
      GENERATE(Catch::Generators::table<const char*, bool, const char*, Change>({
          {"a step", true, "OPTSTATE", [](Resaved& r) { train(r.optimizer, r.params, 1, 2); }},
          {"a count", true, "OPTSTATE", [](Resaved& r) { r.last().step(7); }},
          {"an option", true, "OPTSTATE", [](Resaved& r) { r.options().lr(0.5); }},
          {"replaced", true, "OPTSTATE", [](Resaved& r) { r.last().exp_avg(at::ones({4, 4})); }},
          {"transposed", false, "OPTSTATE", [](Resaved& r) { r.last().exp_avg().t_(); }},
          {"tied", false, "OPTSTATE", [](Resaved& r) { r.last().exp_avg(r.last().exp_avg_sq()); }},
          {"cleared", false, "OPTSTATE", [](Resaved& r) { r.optimizer.state().clear(); }},
          {"a condition", false, "c: max_exp_avg_sq is missing",
           [](Resaved& r) { r.options().amsgrad(true); }},
          {"a gradient", false, "OPTSTATE",
           [](Resaved& r) { param(r.params, "b").mutable_grad() = at::ones({4, 4}); }},
          {"resized", false, "c: exp_avg has shape",
           [](Resaved& r) { r.last().exp_avg().resize_({2, 8}); }},
          {"retyped", false, "c: exp_avg has dtype",
           [](Resaved& r) { r.last().exp_avg(at::ones({4, 4}, at::kDouble)); }},
          {"a bad count", false, "c: step is -1", [](Resaved& r) { r.last().step(-1); }},
          {"a bad option", false, "lr is -1", [](Resaved& r) { r.options().lr(-1); }},
          {"removed", false, "c: has state but is in no group",
           [](Resaved& r) { r.optimizer.param_groups()[0].params().pop_back(); }},
      }));
  CAPTURE(name);
  Resaved run;
  run.optimizer.zero_grad();
  const std::string first = run.outcome_of(run.kept);
  change(run);
  if (is_reused) run.optimizer.zero_grad();
  const std::string second = run.outcome_of(run.kept);
  CHECK(run.reuses() == (is_reused ? 1 : 0));
  CHECK_THAT(second, ContainsSubstring(expected));
  CHECK((second != first));
  CHECK((second == run.outcome_of(Checkpoint().add("optimizer", run.handle))));
}

}  // namespace
}  // namespace optstate::test
