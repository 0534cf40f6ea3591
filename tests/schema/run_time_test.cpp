// Schemas that are loaded at run time or carried by a file, and the rules on values.
#include "galore.hpp"
#include "schema/embedded.hpp"
#include "schema/validate.hpp"
#include "support/ranks.hpp"

namespace optstate::test {
namespace {

struct GaloreOptimizer : Optimizer<demo::galore::Galore> {
  using Optimizer::Optimizer;
  void update(const at::Tensor& /*param*/, const Group& group, State& state) override {
    state.exp_avg_sq.add_(group.lr);
  }
};

Schema schema_from(const std::string& text, const SchemaOptions& options = {}) {
  const TempDir dir;
  write_file(dir / "mine.fbs", text);
  return load_schema(dir / "mine.fbs", options);
}

std::string strict_adamw(const std::string& attributes = "") {
  return R"(include "optimizers/adamw.fbs";
table Strict (optimizer: "adamw")" +
         attributes + R"() { group: optstate.schemas.adamw.Group; state: State; }
table State { base: optstate.schemas.adam.State (mixin); exp_avg: optstate.Tensor (values: "finite"); })";
}

TEST_CASE("named expressions and a global's use of the group work alike compiled and loaded") {
  const Named params = make_params({{"conv", {5, 3, 2}}, {"bias", {5}}});
  GaloreOptimizer optimizer(tensors_of(params), {.rank = 4, .d0 = 0.25});
  CHECK(optimizer.global().d == 0.25);
  CHECK(optimizer.global().bound == 0.25);
  train(optimizer, params, 0, 1);
  StateDict state = keyed(optimizer, params).state_dict();
  CHECK(state.params.at("conv").state.at("exp_avg_sq").as<at::Tensor>().sizes().vec() ==
        std::vector<std::int64_t>{2, 6});
  const Schema loaded = load_schema(OPTSTATE_TESTS_DIR "/schema/galore.fbs");
  CHECK(validate(state, loaded, params).empty());

  state.global["d"] = 0.125;
  state.params.at("conv").state["projector"] = torch::ones({5, 4});
  state.params.at("bias").state["exp_avg_sq"] = torch::full({5}, -1.0F);
  const Names expected = {"global: d is 0.125, expected d >= group.d0",
                          "conv: projector has shape [5, 4], expected [5, 2]",
                          "bias: exp_avg_sq has an element that is not finite and non-negative"};
  CHECK(lines_of(validate(state, loaded, params)) == expected);
  CHECK(lines_of(validate(state, schema_of<demo::galore::Galore>(), params)) == expected);
}

TEST_CASE("each dtype's elements are held to each rule") {
  const auto dtype = GENERATE(at::kHalf, at::kBFloat16, at::kFloat, at::kDouble, at::kFloat8_e5m2,
                              at::kComplexFloat);
  const double inf = std::numeric_limits<double>::infinity();
  for (const double value : {1.0, 0.0, -0.0, -2.0, inf, -inf, std::nan("")}) {
    CAPTURE(dtype, value);
    const at::Tensor wide = torch::ones({700});
    wide[GENERATE(0, 699)] = value;
    const at::Tensor tensor =
        dtype == at::kComplexFloat ? torch::complex(wide, wide) : wide.to(dtype);
    CHECK(detail::ValueRule{.finite = true}.holds_for(tensor) == std::isfinite(value));
    CHECK(detail::ValueRule{.non_negative = true}.holds_for(tensor) == (value >= 0));
    CHECK(detail::ValueRule{.positive = true}.holds_for(tensor) == (value > 0));
  }
}

TEST_CASE("a run that has diverged cannot replace a good checkpoint, nor be loaded") {
  const TempDir dir;
  Trainer trainer(make_params({{"w", {700, 900}}, {"b", {3}}, {"s", {}}}), 1);
  Keyed strict = keyed(trainer.optimizer, trainer.params, schema_from(strict_adamw()));
  const auto path = dir / GENERATE("run", "run.pt", "run.safetensors");
  save(path, strict);
  const std::string good = read_file(path);
  const std::string name = GENERATE("w", "b", "s");
  trainer.state(name, "exp_avg").view(-1)[-1] = std::nan("");
  const Names expected = {name + ": exp_avg has an element that is not finite"};
  CHECK(lines_of(error_of([&] { save(path, strict); })) == expected);
  for (const bool overlap : {false, true})
    CHECK(lines_of(error_of([&] { save_async(path, strict, {.overlap = overlap}).wait(); })) ==
          expected);
  CHECK((read_file(path) == good));

  save(path, trainer.handle);
  trainer.state(name, "exp_avg").zero_();
  const Value before = frozen(strict);
  for (const LoadMode mode : kAllModes)
    CHECK(lines_of(error_of([&] {
            load(path, strict, {.mode = mode, .verify_payload = mode != LoadMode::in_place});
          })) == expected);
  CHECK((frozen(strict) == before));
}

TEST_CASE("one rank's diverged shard fails the save on all") {
  const TempDir dir;
  const Named whole = make_params({{"w", {6, 4}}});
  const Schema schema = schema_from(strict_adamw());
  const std::string error = error_on_all_ranks(2, [&](Ranks& ranks) {
    const Slice own = chunk_of(whole, "w", 0, ranks.rank(), 2);
    Trainer trainer(local_params(whole, {own}, ranks), 1);
    trainer.state(own.local_name(), "exp_avg").div_(ranks.rank());
    save(dir / "run", keyed(trainer.optimizer, trainer.params, schema), {.ranks = &ranks});
  });
  CHECK_THAT(error, ContainsSubstring("exp_avg has an element that is not finite (on rank 0)"));
}

TEST_CASE(
    "a loaded schema takes its migration and predicate as callables, and says when it lacks them") {
  const TempDir dir;
  Trainer trainer(small_params(), 1);
  save(dir / "old", trainer.handle);
  const auto load_under = [&](const std::string& attributes, const SchemaOptions& options) {
    Keyed handle =
        keyed(trainer.optimizer, trainer.params, schema_from(strict_adamw(attributes), options));
    load(dir / "old", handle);
  };
  const std::string migrating = R"(, version: 2, migrate: "upgrade")";
  CHECK_THAT(error_of([&] { load_under(migrating, {}); }).what(),
             ContainsSubstring("give 'upgrade' to load_schema()"));
  load_under(migrating, {.migrate = [](StateDict& state) {
               state.groups[0].options["lr"] = state.version * 0.5;
             }});
  CHECK(trainer.optimizer.param_groups()[0].options().get_lr() == 0.5);
  CHECK_THAT(error_of([&] { load_under(R"(, predicate: "sane")", {}); }).what(),
             ContainsSubstring("needs its predicate 'sane'"));
  const SchemaOptions picky{.predicate = [](const at::Tensor& param, const Map&, const Map& state) {
    return param.dim() == 0 ? std::optional("is at step " + to_string(state.at("step")))
                            : std::nullopt;
  }};
  CHECK(lines_of(error_of([&] { load_under("", picky); })) == Names{"scale: is at step 1"});
}

TEST_CASE("a schema that cannot be loaded or used says why") {
  CHECK_THAT(error_of([] { schema_from("table A { x: Double = 1; }"); }).what(),
             ContainsSubstring("mine.fbs:1:14: error: unknown type 'Double'") &&
                 ContainsSubstring("\n             ^"));
  CHECK_THAT(error_of([] { schema_from("table A {}"); }).what(),
             ContainsSubstring("no table in it has the attribute 'optimizer'"));
  Trainer trainer;
  CHECK_THAT(error_of([&] {
               keyed(trainer.optimizer, trainer.params,
                     load_schema(OPTSTATE_TESTS_DIR "/schema/galore.fbs"));
             }).what(),
             ContainsSubstring("must have the fields of adamw"));
}

TEST_CASE("each shipped schema comes back from a file with the same declarations") {
  for (const std::string& kind : schema_kinds()) {
    const detail::SchemaRules& rules = detail::rules_of(schema_of(kind));
    detail::StateTable state = detail::table_of({.kind = kind, .version = 1});
    state.schema = rules.encoded;
    CHECK(state.schema.size() < 2500);
    CHECK(std::ranges::equal(
        detail::declarations_of(detail::rules_of(*detail::embedded_schema(state)).spec),
        detail::declarations_of(rules.spec)));
  }
}

TEST_CASE("a file's schema creates nothing, and its rules get only so much work") {
  const Schema schema = schema_from(R"(include "optstate.fbs";
table Greedy (optimizer: "greedy") { group: Group; }
table Group {
  huge: optstate.Tensor (backfill, shape: "[2 ** 50]", dtype: "uint8");
  counts: [long];
  items: [optstate.Tensor] (shape: "[min(len(counts), index, 0)]", dtype: "float32");
})");
  detail::StateTable state = detail::table_of({.kind = "greedy", .version = 1});
  state.schema = detail::rules_of(schema).encoded;
  const auto problems_with = [&](std::size_t length) {
    state.groups = {
        {.options = {{"counts", List(length, 1)}, {"items", List(length, torch::empty({0}))}}}};
    return lines_of(detail::validate_table(state, *detail::embedded_schema(state), {}).problems);
  };
  CHECK(problems_with(10).empty());
  CHECK_THAT(problems_with(2000).at(0), ContainsSubstring("the schema's rules take too long"));
}

}  // namespace
}  // namespace optstate::test
