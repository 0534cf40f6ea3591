// Which checkpoints a directory keeps beyond the newest: the best, and those that were set aside.
#include <cmath>

#include "support/run.hpp"
#include "support/watched_storage.hpp"

namespace optstate::test {
namespace {

using StepList = std::vector<std::int64_t>;

// One directory on a disk or in a store, opened anew for each call, alone or on ranks.
struct Restarting {
  void run(DirectoryOptions options, const std::function<void(CheckpointDirectory&, Run&)>& body) {
    options.storage = is_remote ? &storage : nullptr;
    on_all_ranks(std::max(size, 1), [&](Ranks& ranks) {
      DirectoryOptions own = options;
      own.ranks = size == 0 ? nullptr : &ranks;
      Run state(size == 0 ? nullptr : &ranks);
      CheckpointDirectory directory(dir / "runs", own);
      body(directory, state);
    });
  }
  CheckpointDirectory reader() {
    return CheckpointDirectory(dir / "runs",
                               {.read_only = true, .storage = is_remote ? &storage : nullptr});
  }
  // The step of the state that comes back, which need not be the one that it was saved under.
  std::int64_t state_at(std::optional<std::int64_t> step) {
    Run state;
    reader().resume(state.checkpoint, {.step = step});
    CHECK(state.is_exact());
    return state.step;
  }

  bool is_remote;
  int size;
  TempDir dir{};
  WatchedStorage storage{};
};

TEST_CASE("the best checkpoints stay across restarts, and so does the newest") {
  Restarting place{GENERATE(false, true), GENERATE(0, 2)};
  const bool in_background = GENERATE(false, true);
  const std::vector<std::optional<double>> scores = {0.5, 0.2, NAN, 0.2, {}, 0.2, -1.0, 9.0};
  const std::vector<StepList> kept = {{0},       {0, 1},    {0, 1, 2}, {1, 3},
                                      {1, 3, 4}, {1, 3, 5}, {1, 6},    {1, 6, 7}};
  for (std::int64_t step = 0; step < std::ssize(scores); ++step) {
    place.run({.keep_last = 1, .keep_best = 2}, [&](CheckpointDirectory& directory, Run& run) {
      directory.resume(run.checkpoint);
      const SaveOptions options{.score = scores[step]};
      in_background ? directory.save_async(step, run.at(step).checkpoint, options)
                    : void(directory.save(step, run.at(step).checkpoint, options));
      directory.wait();
    });
    CHECK(place.reader().steps() == kept[step]);
  }
  CHECK(place.reader().scores() == std::map<std::int64_t, double>{{1, 0.2}, {6, -1}, {7, 9}});
  CHECK(place.state_at({}) == 7);
  CHECK(place.state_at(6) == 6);
}

TEST_CASE("a step that is saved again has its new score, and the record outlasts a damaged score") {
  const TempDir dir;
  Run run;
  {
    CheckpointDirectory directory(dir / "runs", {.keep_last = 1, .keep_best = 1});
    directory.save(1, run.checkpoint, {.score = 5});
    directory.save(2, run.checkpoint, {.score = 1});
    directory.save(2, run.checkpoint, {.score = 7});
    directory.save(3, run.checkpoint, {.score = 8});
    CHECK(directory.scores() == std::map<std::int64_t, double>{{2, 7}, {3, 8}});
    std::string bytes = read_file(directory.path_of(2));
    bytes.at(55) ^= 0x40;  // The score's exponent.
    write_file(directory.path_of(2), bytes);
  }
  CheckpointDirectory directory(dir / "runs", {.keep_last = 1, .keep_best = 1});
  directory.save(4, run.checkpoint, {.score = 9});
  CHECK(directory.steps() == StepList{2, 4});
  CHECK(error_of([&] { run.checkpoint.save(dir / "a.pt", {.score = 1}); }).code() ==
        Code::unsupported);
}

TEST_CASE("training goes on from an earlier step, and the later checkpoints stay loadable") {
  Restarting place{GENERATE(false, true), GENERATE(0, 2)};
  place.run({.keep_last = 9}, [](CheckpointDirectory& directory, Run& run) {
    for (const std::int64_t step : {1, 2, 3, 4}) directory.save(step, run.at(step).checkpoint);
  });
  place.run({}, [](CheckpointDirectory& directory, Run& run) {
    directory.resume(run.checkpoint, {.step = 2});
  });
  CHECK(place.state_at({}) == 4);  // Looking changes nothing.

  place.run({.keep_last = 2}, [](CheckpointDirectory& directory, Run& run) {
    directory.resume(run.checkpoint, {.step = 2});
    directory.save(3, run.at(13).checkpoint);
  });
  CHECK(place.reader().steps() == StepList{2, 3});
  CHECK(place.state_at({}) == 13);
  CHECK(place.state_at(3) == 13);
  CHECK(place.state_at(4) == 4);

  place.run({.keep_last = 1}, [](CheckpointDirectory& directory, Run& run) {
    directory.resume(run.checkpoint);
    for (const std::int64_t step : {4, 5}) directory.save_async(step, run.at(10 + step).checkpoint);
    directory.wait();
  });
  CHECK(place.reader().steps() == StepList{5});
  CHECK(place.state_at({}) == 15);
  CHECK(place.state_at(3) == 3);
  CHECK(place.state_at(4) == 4);
}

TEST_CASE("a step that is absent or damaged is an error, and a dry run sets nothing aside") {
  const TempDir dir;
  Run run;
  CheckpointDirectory directory(dir / "runs");
  for (const std::int64_t step : {1, 2, 4}) directory.save(step, run.at(step).checkpoint);
  const auto error_at = [&](std::int64_t step) {
    return error_of([&] { directory.resume(run.checkpoint, {.step = step}); });
  };
  CHECK_THAT(error_at(3).what(), ContainsSubstring("it has no step 3; it has 1, 2, 4"));
  write_file(directory.path_of(2), "");
  CHECK(error_at(2).code() == Code::damaged);
  directory.resume(run.checkpoint, {.dry_run = true, .step = 1});
  CHECK(error_of([&] { directory.save(2, run.checkpoint); }).code() == Code::usage);
  CHECK(directory.steps() == StepList{1, 2, 4});
  CHECK(error_of([&] { run.checkpoint.load(directory.path_of(1), {.step = 1}); }).code() ==
        Code::usage);
}

TEST_CASE("removing its marker brings a checkpoint back, and a stale marker hides no new one") {
  const TempDir dir;
  Run run;
  CheckpointDirectory directory(dir / "runs", {.keep_last = 9});
  for (const std::int64_t step : {1, 3, 4}) directory.save(step, run.at(step).checkpoint);
  directory.resume(run.checkpoint, {.step = 1});
  directory.save(2, run.at(2).checkpoint);
  REQUIRE(std::filesystem::remove(dir / "runs/step-000000003.optstate.set-aside"));
  REQUIRE(std::filesystem::remove(dir / "runs/step-000000004.optstate"));
  CHECK(directory.resume(run.checkpoint).step == 3);
  directory.save(4, run.at(14).checkpoint);
  CHECK(directory.path_of(4).filename() == "step-000000004.2.optstate");
  CHECK(directory.steps() == StepList{1, 2, 3, 4});
}

}  // namespace
}  // namespace optstate::test
