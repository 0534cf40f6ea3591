// Files that each released format version wrote must open whole. They are never written again.
#include <random>

#include "support/ranks.hpp"

namespace optstate::test {

struct FixtureProgress {
  std::int64_t step = 0;
  std::string phase;
  std::optional<double> best;
  std::mt19937 shuffler;
};

namespace {

namespace fs = std::filesystem;

at::Tensor counting(at::IntArrayRef shape, double first) {
  return at::arange(c10::multiply_integers(shape)).view(shape) + first;
}

// Values that depend on no generator and no optimizer's arithmetic.
Named fixture_params(double first) {
  return {{"fc.weight", counting({5, 3}, first).requires_grad_()},
          {"fc.bias", counting({5}, first + 50).to(at::kBFloat16).requires_grad_()},
          {"unused", counting({2}, first).requires_grad_()}};
}

StateDict fixture_state() {
  StateDict state =
      Trainer(fixture_params(0), 0, torch::optim::AdamWOptions(0.25).betas({0.5, 0.75}))
          .handle.state_dict();
  state.groups[0].options["initial_lr"] = 0.5;
  for (const char* name : {"fc.weight", "fc.bias"}) {
    const at::Tensor base = param(fixture_params(0), name).detach();
    state.params.at(name).state = {{"step", 7}, {"exp_avg", base + 100}, {"exp_avg_sq", base * 2}};
  }
  return state;
}

Value fixture_values() {
  Map ordered{{7, counting({2, 3}, 0).t()}, {"sparse", counting({2, 2}, 0).to_sparse()}};
  ordered.subclass =
      std::make_shared<Object>(Object{"collections", "OrderedDict", Object::Form::call});
  return List{None(),
              true,
              -3,
              0.1,
              "tëxt",
              Bytes{"\xff"},
              Tuple{1},
              ordered,
              counting({}, 4),
              Object{"argparse", "Namespace", Object::Form::instance, {}, Map{{"seed", 1}}}};
}

struct FixtureRun {
  explicit FixtureRun(const Named& params) : trainer(params) {
    checkpoint.add("model", *this)
        .add("optimizer", trainer.handle)
        .add("progress", progress)
        .add("values", values);
  }
  const Named& named_parameters() const { return trainer.params; }
  static Named named_buffers() { return {}; }

  Trainer<> trainer;
  FixtureProgress progress;
  Value values;
  Checkpoint checkpoint;
};

void write_fixtures(const fs::path& folder) {
  const auto filled = [](FixtureRun& run, const StateDict& state) -> Checkpoint& {
    run.trainer.handle.load_state_dict(state);
    run.progress = {7, "warm-up", 1.5, std::mt19937(3)};
    run.values = fixture_values();
    return run.checkpoint;
  };
  FixtureRun run(fixture_params(0));
  filled(run, fixture_state()).save(folder / "whole-run.optstate");
  save(folder / "single.optstate", run.trainer.handle);
  CheckpointDirectory directory(folder / "directory");
  for (const std::int64_t step : {1, 2, 3}) directory.save(step, run.checkpoint, {.score = 0.5});
  directory.resume(run.checkpoint, {.step = 1});
  run.progress.step = 8;
  directory.save(2, run.checkpoint, {.score = -0.25});
  on_all_ranks(2, [&](Ranks& ranks) {
    const Slices slices = {
        chunk_of(fixture_params(0), "fc.weight", 0, ranks.rank(), 2), {"fc.bias"}, {"unused"}};
    FixtureRun part(local_params(fixture_params(0), slices, ranks));
    filled(part, sliced_state(fixture_state(), slices))
        .save(folder / "sharded.optstate", {.ranks = &ranks});
  });
}

fs::path fixtures_of(int version) {
  return fs::path(OPTSTATE_TESTS_DIR) / c10::str("compatibility/format-", version);
}

TEST_CASE("files of each released format open whole") {
  const fs::path folder = fixtures_of(GENERATE(1, 2));
  Trainer single(reversed_copy(fixture_params(9)));
  CHECK(load(folder / "single.optstate", single.handle).payload_verified);
  CHECK(frozen(single.handle) == frozen(fixture_state()));
  for (const char* name : {"whole-run.optstate", "sharded.optstate"}) {
    CAPTURE(name);
    FixtureRun run(fixture_params(9));
    CHECK(run.checkpoint.load(folder / name).payload_verified);
    CHECK(weights_of(run.trainer.params) == weights_of(fixture_params(0)));
    CHECK(frozen(run.trainer.handle) == frozen(fixture_state()));
    const auto& [step, phase, best, shuffler] = run.progress;
    CHECK(step == 7);
    CHECK(phase == "warm-up");
    CHECK(best == 1.5);
    CHECK(shuffler == std::mt19937(3));
    CHECK(run.values == fixture_values());
  }
}

TEST_CASE("a directory of format 2 keeps its scores and the checkpoints that it set aside") {
  CheckpointDirectory directory(fixtures_of(2) / "directory", {.read_only = true});
  CHECK(directory.scores() == std::map<std::int64_t, double>{{1, 0.5}, {2, -0.25}});
  FixtureRun run(fixture_params(9));
  CHECK(directory.resume(run.checkpoint).step == 2);
  CHECK(run.progress.step == 8);
  CHECK(directory.resume(run.checkpoint, {.step = 3}).step == 3);
  CHECK(run.progress.step == 7);
}

// Each width of float fills chunks of its own, so that each is compressed in its own way.
Value compressed_fixture() {
  Map tree{{"values", fixture_values()}};
  for (const at::ScalarType dtype : {at::kDouble, at::kFloat, at::kBFloat16, at::kLong})
    tree.insert(c10::toString(dtype), (counting({8192}, 0).remainder(251) - 99).to(dtype));
  return tree;
}

TEST_CASE("a compressed file of format 3 opens whole") {
  const fs::path file = fixtures_of(3) / "compressed.optstate";
  CHECK(file_size(file) < 8192 * (8 + 4 + 2 + 8));
  CHECK(read(file) == compressed_fixture());
}

// For a new format version: unit_tests '[write-fixtures]', in that version's new folder.
TEST_CASE("writes this version's fixtures", "[.][write-fixtures]") {
  REQUIRE(fs::is_empty(fs::current_path()));
  write_fixtures(fs::current_path());
  write("compressed.optstate", compressed_fixture(), {.compress = true});
}

}  // namespace
}  // namespace optstate::test
