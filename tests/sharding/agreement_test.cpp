// Ranks succeed or fail together.
#include <thread>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "support/rows.hpp"

namespace optstate::test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

fs::path file_of_rank(const fs::path& directory, int rank) {
  for (const auto& file : fs::directory_iterator(directory)) {
    if (file.path().filename().string().starts_with(c10::str("rank-", rank, "."))) return file;
  }
  throw std::logic_error("no such file");
}

TEST_CASE("if one rank cannot load, none does, and all say why") {
  const TempDir dir;
  save_rows(dir / "run", 3);
  const LoadMode mode = GENERATE(from_range(kAllModes));
  std::string bytes = read_file(file_of_rank(dir / "run", 2));
  std::atomic<int> changed = 0;
  const auto load_error = [&] {
    return error_on_all_ranks(3, [&](Ranks& ranks) {
      Trainer local(own_rows(ranks), 1);
      const Value before = frozen(local.handle);
      try {
        load(dir / "run", local.handle, {.mode = mode, .ranks = &ranks});
      } catch (const Error&) {
        changed += frozen(local.handle) == before ? 0 : 1;
        throw;
      }
    });
  };
  bytes[4096] ^= 1;
  write_file(file_of_rank(dir / "run", 2), bytes);
  const std::string damage = load_error();
  CHECK_THAT(damage, ContainsSubstring("is damaged"));
  CHECK_THAT(damage, ContainsSubstring("of rank-2."));
  CHECK_THAT(damage, ContainsSubstring("(on rank 2)"));
  write_file(file_of_rank(dir / "run", 2), read_file(file_of_rank(dir / "run", 1)));
  CHECK_THAT(load_error(), ContainsSubstring("not the one that the manifest was written for"));
  fs::remove(file_of_rank(dir / "run", 2));
  CHECK_THAT(load_error(), ContainsSubstring("the file is missing (on rank 2)"));
  CHECK(changed == 0);
}

TEST_CASE("ranks that open different checkpoints load neither") {
  const TempDir dir;
  const bool sharded = GENERATE(true, false);
  for (const int steps : {1, 2}) {
    const fs::path path = dir / std::to_string(steps - 1);
    sharded ? save_rows(path, 2, steps) : void(save(path, Trainer(table(), steps).handle));
  }
  const Names thrown = on_ranks(2, [&](Ranks& ranks) {
    Trainer local(own_rows(ranks));
    load(dir / std::to_string(ranks.rank()), local.handle, {.ranks = &ranks});
  });
  for (const std::string& text : thrown)
    CHECK_THAT(text, ContainsSubstring("ranks 0 and 1 opened different checkpoints"));
}

TEST_CASE("ranks that save to different places commit nothing") {
  const TempDir dir;
  save_rows(dir / "a/run", 2);
  save_rows(dir / "b/run", 2);
  const auto error_for = [&](const std::string& second) {
    return error_on_all_ranks(2, [&](Ranks& ranks) {
      try {
        save(dir / (ranks.rank() == 0 ? "a/run" : second), Trainer(own_rows(ranks), 3).handle,
             {.ranks = &ranks});
      } catch (const Error& error) {
        throw std::runtime_error(lines_of(error).at(0));
      }
    });
  };
  CHECK(error_for("a/other") == "rank 0 saves to 'run', but rank 1 to 'other'");
  CHECK_THAT(error_for("b/run"), ContainsSubstring("rank 0 cannot see the file of rank 1"));
  Trainer merged(table());
  load(dir / "a/run", merged.handle);
  CHECK(merged.handle.state_dict().params.at("w").state.at("step") == Value(2));
}

TEST_CASE("a background save that one rank cannot start fails on all at once, and no later one") {
  const TempDir dir;
  std::atomic<int> refusals = 0;
  on_all_ranks(2, [&](Ranks& ranks) {
    Trainer local(own_rows(ranks), 1);
    std::int64_t step = 0;
    local.handle.add_hooks({.before_save = [&] {
      if (step == 2 && ranks.rank() == 1) throw std::bad_alloc();
    }});
    Checkpoint checkpoint;
    checkpoint.add("optimizer", local.handle);
    CheckpointDirectory directory(dir / "runs", {.keep_last = 9, .ranks = &ranks});
    for (step = 1; step <= 5; ++step) {
      try {
        directory.save_async(step == 4 && ranks.rank() == 0 ? -1 : step, checkpoint);
      } catch (const Error&) {
        ++refusals;
      }
    }
  });
  CHECK(refusals == 4);
  CHECK(CheckpointDirectory(dir / "runs").steps() == std::vector<std::int64_t>{1, 3, 5});
}

TEST_CASE("a rank that never comes gives a timeout that names it") {
  const TempDir dir;
  save_rows(dir / "run", 3);
  const int dead = GENERATE(0, 2);
  const bool saving = GENERATE(true, false);
  const Names thrown = on_ranks(
      3,
      [&](Ranks& ranks) {
        if (ranks.rank() == dead) return;
        Trainer local(own_rows(ranks), 1);
        saving ? void(save(dir / "run", local.handle, {.ranks = &ranks}))
               : void(load(dir / "run", local.handle, {.ranks = &ranks}));
      },
      1000ms);
  CHECK_THAT(thrown[1], ContainsSubstring(c10::str("rank ", dead, " did not answer within 1 s")));
  CHECK(thrown[2 - dead] == thrown[1]);
  Trainer merged(table());
  load(dir / "run", merged.handle);
  CHECK(merged.handle.state_dict().params.at("w").state.at("step") == Value(2));
}

TEST_CASE("ranks go on after a failure, leave no keys, and ignore an earlier run's") {
  const TempDir dir;
  const c10::intrusive_ptr<c10d::Store> store = c10::make_intrusive<c10d::HashStore>();
  CHECK_THAT(error_of([&] { Ranks(store, 1, 2, 20ms); }).what(),
             ContainsSubstring("rank 0 did not answer"));
  std::atomic<int> refusals = 0;
  std::vector<std::int64_t> keys;
  for (const int saves : {1, 5}) {
    const auto run = [&](int rank) {
      Ranks ranks(store, rank, 2);
      Trainer local(own_rows(ranks), 1);
      try {
        load(dir / "absent", local.handle, {.ranks = &ranks});
      } catch (const Error&) {
        ++refusals;
      }
      std::vector<SaveHandle> pending;
      for (int i = 0; i < saves; ++i)
        pending.push_back(save_async(dir / std::to_string(i % 2), local.handle, {.ranks = &ranks}));
      for (SaveHandle& handle : pending) handle.wait();
    };
    std::jthread other(run, 1);
    run(0);
    other.join();
    keys.push_back(store->getNumKeys());
  }
  CHECK(refusals == 4);
  CHECK(keys[1] <= keys[0]);
}

TEST_CASE("saving over a checkpoint leaves only the new one, and other files") {
  const TempDir dir;
  save_rows(dir / "run", 3);
  write_file(dir / "run/rank-0.notes.optstate", "mine");
  save_rows(dir / "run", 2, 5);
  CHECK(std::distance(fs::directory_iterator(dir / "run"), {}) == 4);
  CHECK(read_file(dir / "run/rank-0.notes.optstate") == "mine");
  Trainer half(make_params({{"w", {3, 2}}}));
  fs::remove(dir / "run/rank-0.notes.optstate");
  CHECK_THAT(error_of([&] { load(file_of_rank(dir / "run", 1), half.handle); }).what(),
             ContainsSubstring("w[3:6, 0:2]"));
}

}  // namespace
}  // namespace optstate::test
