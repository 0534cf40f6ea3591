#include <thread>

#include "support/processes.hpp"
#include "support/run.hpp"

namespace optstate::test {
namespace {

namespace fs = std::filesystem;
using Steps = std::vector<std::int64_t>;

void flip_byte(const fs::path& path, std::size_t offset) {
  std::string bytes = read_file(path);
  bytes.at(offset) ^= 1;
  write_file(path, bytes);
}

void save_steps(CheckpointDirectory& directory, const Steps& steps) {
  Run run;
  for (const std::int64_t step : steps) directory.save(step, run.at(step).checkpoint);
}

TEST_CASE("a directory keeps the last N and every Kth, and resumes from the newest") {
  const TempDir dir;
  const bool in_background = GENERATE(false, true);
  const int size = GENERATE(0, 2);
  const auto train_in = [&](Ranks* ranks) {
    Run run(ranks);
    CheckpointDirectory directory(dir / "new/runs",
                                  {.keep_last = 2, .keep_every = 4, .ranks = ranks});
    if (directory.resume(run.checkpoint).step) throw std::logic_error("it was not empty");
    for (std::int64_t step = 1; step <= 10; ++step) {
      in_background ? directory.save_async(step, run.at(step).checkpoint)
                    : void(directory.save(step, run.at(step).checkpoint));
    }
  };
  size == 0 ? train_in(nullptr) : on_all_ranks(size, [&](Ranks& ranks) { train_in(&ranks); });
  CHECK(std::distance(fs::directory_iterator(dir / "new/runs"), {}) == 5);  // With the record.
  CheckpointDirectory directory(dir / "new/runs");
  CHECK(directory.steps() == Steps{4, 8, 9, 10});
  Run run;
  CHECK(directory.resume(run.checkpoint).step == 10);
  CHECK(run.step == 10);
  CHECK(run.is_exact());
}

TEST_CASE("a resume skips damage and says so, and damage never displaces a good checkpoint") {
  const TempDir dir;
  {
    CheckpointDirectory directory(dir / "runs", {.keep_last = 9});
    save_steps(directory, {10, 20, 30, 40, 50, 60});
    flip_byte(directory.path_of(30), 4096);  // A tensor.
    flip_byte(directory.path_of(40), 17);    // The format's version.
    flip_byte(directory.path_of(50), 0);     // The magic.
    write_file(directory.path_of(60), "");
  }
  CheckpointDirectory directory(dir / "runs", {.keep_last = 2});
  Run run;
  const Resumed resumed = directory.resume(run.checkpoint);
  CHECK(resumed.step == 20);
  CHECK(run.step == 20);
  CHECK(run.is_exact());
  REQUIRE(resumed.skipped.size() == 4);
  CHECK(resumed.skipped[0].step == 60);
  CHECK_THAT(resumed.skipped[0].error.what(),
             ContainsSubstring("step-000000060.optstate: the file is empty"));
  save_steps(directory, {35});
  CHECK(directory.steps() == Steps{20, 30, 35, 40, 50, 60});
  save_steps(directory, {40, 70});
  CHECK(directory.steps() == Steps{40, 50, 60, 70});
  save_steps(directory, {80});
  CHECK(directory.steps() == Steps{70, 80});
}

TEST_CASE("all ranks skip a sharded checkpoint that one finds damaged") {
  const TempDir dir;
  on_all_ranks(2, [&](Ranks& ranks) {
    Run run(&ranks);
    CheckpointDirectory directory(dir / "runs", {.ranks = &ranks});
    for (const std::int64_t step : {1, 2}) directory.save(step, run.at(step).checkpoint);
  });
  for (const auto& file : fs::directory_iterator(dir / "runs/step-000000002.optstate")) {
    if (file.path().filename().string().starts_with("rank-1")) flip_byte(file, 4096);
  }
  on_all_ranks(3, [&](Ranks& ranks) {
    Run run(&ranks);
    const Resumed resumed =
        CheckpointDirectory(dir / "runs", {.ranks = &ranks}).resume(run.checkpoint);
    if (resumed.step != 1 || resumed.skipped.size() != 1 || !run.is_exact())
      throw std::logic_error("wrong step");
  });
}

TEST_CASE("a damaged step can be saved again in the other form") {
  const TempDir dir;
  Ranks alone({}, 0, 1);
  const bool was_sharded = GENERATE(true, false);
  const auto path = dir / "runs/step-000000002.optstate";
  for (const bool sharded : {was_sharded, !was_sharded}) {
    Ranks* const ranks = sharded ? &alone : nullptr;
    Run run(ranks);
    CheckpointDirectory directory(dir / "runs", {.ranks = ranks});
    if (!directory.resume(run.checkpoint).step) directory.save(1, run.at(1).checkpoint);
    directory.save(2, run.at(2).checkpoint);
    if (sharded == was_sharded) flip_byte(sharded ? path / "manifest.optstate" : path, 100);
  }
  Run run;
  CHECK(CheckpointDirectory(dir / "runs").resume(run.checkpoint).step == 2);
  CHECK(run.is_exact());
}

TEST_CASE("a mismatch, or damage to every checkpoint, is an error and no fresh start") {
  const TempDir dir;
  CheckpointDirectory directory(dir / "runs");
  Run wider(nullptr, 7);
  directory.save(1, wider.at(1).checkpoint);
  save_steps(directory, {2});
  CHECK(error_of([&] { directory.resume(wider.checkpoint); }).code() == Code::wrong_shape);
  CHECK_THAT(error_of([&] { directory.save(1, wider.checkpoint); }).what(),
             ContainsSubstring("it has the later step 2"));
  for (const std::int64_t step : {1, 2}) flip_byte(directory.path_of(step), 100);
  CHECK_THAT(error_of([&] { directory.resume(wider.checkpoint); }).what(),
             ContainsSubstring("every checkpoint is damaged: 2 problems"));
}

TEST_CASE("a directory clears temporary files, and touches nothing that it cannot account for") {
  const TempDir dir;
  const std::string id = "0123456789abcdef";
  const Names foreign = {".best.optstate.optstate-tmp-" + id, "best.optstate",
                         "step-000000001.optstate.bak", "step-1.optstate"};
  for (const std::string& name : foreign) write_file(dir / name, "theirs");
  write_file(dir / (".step-000000003.optstate.optstate-tmp-" + id), "torn");
  fs::create_directory(dir / "step-000000004.optstate");
  write_file(dir / ("step-000000004.optstate/rank-0." + id + ".optstate"), "uncommitted");
  fs::create_symlink("best.optstate", dir / "step-000000002.optstate");
  {
    CheckpointDirectory directory(dir / ".", {.keep_last = 1});
    save_steps(directory, {5, 6});
  }
  Names expected = foreign;
  expected.insert(expected.end(), {"optstate-record", "step-000000002.optstate",
                                   "step-000000004.optstate", "step-000000006.optstate"});
  std::ranges::sort(expected);
  CHECK(dir.files() == expected);
}

TEST_CASE("a second writer is refused, in this process or another, and a reader is not",
          "[forks]") {
  const TempDir dir;
  std::optional<CheckpointDirectory> writer(std::in_place, dir / "runs");
  save_steps(*writer, {1});
  CHECK(error_of([&] { CheckpointDirectory(dir / "runs/."); }).code() == Code::busy);
  CHECK(in_child([&] {
          return refused_with("another process is writing",
                              [&] { CheckpointDirectory(dir / "runs"); });
        }) == 0);
  CheckpointDirectory reader(dir / "runs", {.read_only = true});
  Run run;
  CHECK(reader.resume(run.checkpoint).step == 1);
  CHECK(error_of([&] { reader.save(2, run.checkpoint); }).code() == Code::usage);
  writer.reset();
  CHECK(CheckpointDirectory(dir / "runs").steps() == Steps{1});
}

TEST_CASE("after a failed background save, the next one is written and then reports it") {
  const TempDir dir;
  CheckpointDirectory directory(dir / "runs", {.keep_last = 1});
  save_steps(directory, {1});
  Run run;
  directory.save_async(5, run.at(5).checkpoint, {.progress = [](auto, auto) { return false; }});
  const Error error = error_of([&, in_background = GENERATE(false, true)] {
    in_background ? directory.save_async(3, run.at(3).checkpoint)
                  : void(directory.save(3, run.at(3).checkpoint));
  });
  CHECK(error.code() == Code::cancelled);
  CHECK_THAT(error.what(), ContainsSubstring("step 3 was saved"));
  CHECK_THAT(error.what(), ContainsSubstring("000000005"));
  CHECK(directory.steps() == Steps{3});
  save_steps(directory, {4});
  CHECK(directory.steps() == Steps{4});
}

TEST_CASE(
    "shards whose manifest is lost stop a fresh start, and stay until their own run has moved on") {
  const TempDir dir;
  Ranks alone({}, 0, 1);
  Run run(&alone);
  CheckpointDirectory(dir / "runs", {.ranks = &alone}).save(7, run.at(7).checkpoint);
  const fs::path shards = dir / "runs/step-000000007.optstate";
  fs::remove(shards / "manifest.optstate");
  const fs::path shard = *fs::directory_iterator(shards);

  CheckpointDirectory directory(dir / "runs", {.keep_last = 1, .ranks = &alone});
  CHECK_THAT(error_of([&] { directory.resume(run.checkpoint); }).what(),
             ContainsSubstring("07.optstate has shards, but no manifest"));
  directory.save(1, run.at(1).checkpoint);
  const SaveOptions stop{.progress = [](auto, auto) { return false; }};
  CHECK(error_of([&] { directory.save(7, run.at(7).checkpoint, stop); }).code() == Code::cancelled);
  CHECK(fs::exists(shard));
  directory.save(8, run.at(8).checkpoint);
  CHECK_FALSE(fs::exists(shards));
}

TEST_CASE("the lock outlasts a backup of the folder, and no child keeps it", "[forks]") {
  const TempDir dir;
  std::optional<CheckpointDirectory> writer(std::in_place, dir / "runs");
  fs::copy(dir / "runs", dir / "backup");
  CHECK(in_child([&] {
          writer.reset();
          return refused_with("another process", [&] { CheckpointDirectory(dir / "runs"); });
        }) == 0);
  writer.reset();

  const auto grandchild = shared_with_children<pid_t>();
  in_child([&] {
    const CheckpointDirectory killed(dir / "runs");
    if (fork() == 0) *grandchild = getpid(), pause();
    while (*grandchild == 0) std::this_thread::yield();
    return raise(SIGKILL) == 0;
  });
  CHECK(CheckpointDirectory(dir / "runs").steps().empty());
  CHECK(kill(*grandchild, SIGKILL) == 0);
}

TEST_CASE("a URL is no folder's name") {
  const Run run;
  for (const char* url : {"s3://bucket/run", "gs:/bucket/run"}) {
    CHECK(error_of([&] { CheckpointDirectory{url}; }).code() == Code::unsupported);
    CHECK_THAT(error_of([&] { run.checkpoint.save(url); }).what(), ContainsSubstring("is a URL"));
  }
  CHECK(error_of([&] { CheckpointDirectory{"~/runs"}; }).code() == Code::usage);
}

TEST_CASE("a read-only directory can be resumed from, and names its cause to a writer", "[forks]") {
  const TempDir dir;
  Run run;
  CheckpointDirectory(dir / "runs").save(1, run.at(1).checkpoint);
  fs::permissions(dir / "runs", fs::perms(0555));
  CHECK(
      in_child([&] {
        constexpr uid_t kNobody = 65534;  // Permissions do not bind root.
        if (geteuid() == 0 && setuid(kNobody) != 0) return false;
        return CheckpointDirectory(dir / "runs", {.read_only = true}).resume(run.checkpoint).step ==
                   1 &&
               refused_with("Permission denied", [&] { CheckpointDirectory(dir / "runs"); }) &&
               refused_with("Permission denied", [&] { run.checkpoint.save(dir / "runs/other"); });
      }) == 0);
  fs::permissions(dir / "runs", fs::perms(0755));
}

TEST_CASE("a load that races saves gets one whole checkpoint, or is told to try again", "[soak]") {
  const TempDir dir;
  Ranks alone({}, 0, 1);
  Ranks* const ranks = GENERATE(false, true) ? &alone : nullptr;
  Run writer(ranks);
  writer.at(1).checkpoint.save(dir / "run", {.ranks = ranks});
  std::atomic<bool> done = false;
  const std::jthread saving([&] {
    for (std::int64_t step = 2; step < rounds(60); ++step)
      writer.at(step).checkpoint.save(dir / "run", {.ranks = ranks});
    done = true;
  });
  Run reader;
  int loads = 0;
  while (!done || loads == 0) {
    try {
      reader.checkpoint.load(dir / "run");
      ++loads;
      CHECK(reader.is_exact());
    } catch (const Error& error) {
      CHECK(ranks != nullptr);
      CHECK(error.code() == Code::busy);
    }
  }
}

}  // namespace
}  // namespace optstate::test
