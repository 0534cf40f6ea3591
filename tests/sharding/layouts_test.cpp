// What each rank may hold: shards, replicas, pipeline stages and values of its own.
#include "support/rows.hpp"

namespace optstate::test {
namespace {

TEST_CASE("a save refuses gaps, overlaps and replicas that differ") {
  const TempDir dir;
  const auto error_for = [&](const Slice& first, const Slice& second, double second_lr = 1e-3,
                             int second_steps = 1) {
    return error_on_all_ranks(2, [&](Ranks& ranks) {
      const bool is_first = ranks.rank() == 0;
      const Trainer local(local_params(table(), {is_first ? first : second}, ranks),
                          is_first ? 1 : second_steps,
                          torch::optim::AdamWOptions(is_first ? 1e-3 : second_lr));
      save(dir / "run", local.handle, {.ranks = &ranks});
    });
  };
  const Slice top{"w", {0, 0}, {3, 2}};
  const Slice all{"w", {0, 0}, {6, 2}};
  CHECK_THAT(
      error_for(top, {"w", {4, 0}, {2, 2}}),
      ContainsSubstring("w: its shards have a gap: they cover 10 of the 12 elements of [6, 2]"));
  CHECK_THAT(error_for(top, {"w", {2, 0}, {3, 2}}),
             ContainsSubstring("an overlap: [0:3, 0:2] and [2:5, 0:2]"));
  CHECK_THAT(
      error_for(top, {"w"}),
      ContainsSubstring("is a shard of [6, 2] on rank 0, but not declared a shard on rank 1"));
  CHECK_THAT(error_for(top, {"w", {3, 0}, {3, 2}}, 0.5),
             ContainsSubstring("has other options on rank 1 than on rank 0"));
  CHECK_THAT(error_for(all, all, 1e-3, 2),
             ContainsSubstring("differs between ranks 0 and 1, which both hold [0:6, 0:2]"));
  CHECK(dir.files().empty());
}

TEST_CASE("shards that nobody declared are not taken for replicas") {
  const TempDir dir;
  const std::string error = error_on_all_ranks(2, [&](Ranks& ranks) {
    const at::Tensor rows = chunk_of(table(), "w", 0, ranks.rank(), 2).of(param(table(), "w"));
    save(dir / "run", Trainer({{"w", rows.requires_grad_()}}, 1).handle, {.ranks = &ranks});
  });
  CHECK_THAT(error, ContainsSubstring("w: differs between ranks 0 and 1"));
  CHECK_THAT(error, ContainsSubstring("declare"));
}

TEST_CASE("a shard is matched by its global name alone") {
  const TempDir dir;
  save_rows(dir / "run", 2);
  Ranks alone({}, 0, 1);
  Trainer local(table());
  alone.declare(local.params[0].second, {{6, 2}, {0, 0}, "table"});
  CHECK(error_of([&] { load(dir / "run", local.handle, {.ranks = &alone}); }).code() ==
        Code::missing);
}

TEST_CASE("pipeline stages keep their own group 0, and merge onto one rank") {
  const TempDir dir;
  const Named whole = make_params({{"first", {3}}, {"second", {3}}});
  const auto stage_of = [&](const Ranks& ranks) {
    return Named{reversed_copy(whole)[1 - ranks.rank()]};
  };
  on_all_ranks(2, [&](Ranks& ranks) {
    const Trainer stage(stage_of(ranks), 1, torch::optim::AdamWOptions(ranks.rank() + 1.0));
    save(dir / "run", stage.handle, {.ranks = &ranks});
  });
  Keyed merged = make_keyed<torch::optim::AdamW>(whole, torch::optim::AdamWOptions(),
                                                 {{{"second"}}, {{"first"}}});
  load(dir / "run", merged);
  CHECK(merged.optimizer().param_groups()[0].options().get_lr() == 2.0);
  CHECK(merged.optimizer().param_groups()[1].options().get_lr() == 1.0);
  Trainer one_group(whole);
  CHECK_THAT(error_of([&] { load(dir / "run", one_group.handle); }).what(),
             ContainsSubstring("lr has several values"));
  // A stage that no rank takes is unexpected on all.
  CHECK_THAT(error_on_all_ranks(2,
                                [&](Ranks& ranks) {
                                  Trainer stage(Named{reversed_copy(whole)[1]});
                                  load(dir / "run", stage.handle, {.ranks = &ranks});
                                }),
             ContainsSubstring("second: in the file, but not in the optimizer"));
}

TEST_CASE("values that differ between ranks return to the same ranks only") {
  const TempDir dir;
  std::vector<std::int64_t> seeds(3);
  const auto run = [&](Ranks& ranks, bool saving, bool allow_first = false) {
    std::int64_t step = saving ? 9 : 0;
    std::int64_t& seed = seeds.at(ranks.rank()) = saving ? 100 + ranks.rank() : 0;
    Checkpoint checkpoint;
    checkpoint.add("step", step).add("seed", seed);
    if (saving) return void(checkpoint.save(dir / "run", {.ranks = &ranks}));
    checkpoint.load(dir / "run", {.allow_first_rank_values = allow_first, .ranks = &ranks});
    seed += step;
  };
  on_all_ranks(2, [&](Ranks& ranks) { run(ranks, true); });
  on_all_ranks(2, [&](Ranks& ranks) { run(ranks, false); });
  CHECK(seeds == std::vector<std::int64_t>{109, 110, 0});
  CHECK_THAT(error_on_all_ranks(3, [&](Ranks& ranks) { run(ranks, false); }),
             ContainsSubstring("seed: differs between the 2 ranks that saved it"));
  on_all_ranks(3, [&](Ranks& ranks) { run(ranks, false, true); });
  CHECK(seeds == std::vector<std::int64_t>{109, 109, 109});
}

}  // namespace
}  // namespace optstate::test
