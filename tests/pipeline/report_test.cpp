#include <thread>

#include "device/write_barrier.hpp"
#include "support/ranks.hpp"

namespace optstate::test {
namespace {

std::uint64_t size_on_disk(const std::filesystem::path& path) {
  if (!is_directory(path)) return file_size(path);
  std::uint64_t total = 0;
  for (const auto& file : std::filesystem::directory_iterator(path)) total += file.file_size();
  return total;
}

struct ReportedRun {
  ReportedRun() { checkpoint.add("weights", weights); }
  at::Tensor weights = torch::randn({600, 1000});
  Checkpoint checkpoint;
};

TEST_CASE("a save reports the size of what it wrote, in every format") {
  const auto [format, compress] =
      GENERATE(Catch::Generators::table<FileFormat, bool>({{FileFormat::optstate, false},
                                                           {FileFormat::optstate, true},
                                                           {FileFormat::torch, false},
                                                           {FileFormat::safetensors, false},
                                                           {FileFormat::dcp, false}}));
  const TempDir dir;
  const ReportedRun run;
  const SaveOptions options{.format = format, .compress = compress};
  const SaveReport now = run.checkpoint.save(dir / "now", options);
  CHECK(now.bytes == size_on_disk(dir / "now"));
  CHECK(now.seconds > 0);
  CHECK(now.seconds_blocked == now.seconds);
  const SaveReport later = run.checkpoint.save_async(dir / "later", options).wait();
  CHECK(later.bytes == size_on_disk(dir / "later"));
}

TEST_CASE("the time of a background save's writing does not count as blocked") {
  const TempDir dir;
  ReportedRun run;
  const auto slowly = [](auto, auto) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    return true;
  };
  SaveHandle handle = run.checkpoint.save_async(dir / "run", {.progress = slowly});
  const SaveReport report = handle.wait();
  CHECK(report.seconds_blocked > 0);
  CHECK(report.seconds >= report.seconds_blocked + 0.02);
  CHECK(handle.wait().seconds == report.seconds);
  CHECK(run.checkpoint.load(dir / "run", {.progress = slowly}).seconds >= 0.02);
}

TEST_CASE("a write barrier tells for how long a step waited for it") {
  const std::vector<at::Tensor> tensors{torch::zeros({4})};
  CHECK(detail::WriteBarrier(tensors).lift() == 0);
  double waited = 0;
  // The writer may not have arrived when the barrier is lifted.
  for (int attempt = 0; attempt < 1000 && waited == 0; ++attempt) {
    detail::WriteBarrier barrier(tensors);
    const std::jthread writer([&] { tensors[0].add_(1); });
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    waited = barrier.lift();
  }
  CHECK(waited > 0);
  CHECK(detail::WriteBarrier(tensors).lift() == 0);
}

TEST_CASE("a directory's totals count each save once, however many threads wait for it") {
  const TempDir dir;
  const ReportedRun run;
  CheckpointDirectory directory(dir / "run");
  const SaveReport first = directory.save(1, run.checkpoint);
  CHECK(first.bytes == size_on_disk(directory.path_of(1)));
  directory.save_async(2, run.checkpoint);
  {
    const std::jthread other([&] { directory.wait(); });
    directory.wait();
  }
  CHECK_THROWS_AS(directory.save(0, run.checkpoint), Error);
  const SaveTotals totals = directory.totals();
  CHECK(totals.saves == 2);
  CHECK(totals.bytes == first.bytes + size_on_disk(directory.path_of(2)));
  CHECK(totals.seconds > totals.seconds_blocked);
  CHECK(totals.seconds_blocked > first.seconds);
}

TEST_CASE("the ranks' reports add up to the size of a sharded checkpoint") {
  const TempDir dir;
  const ReportedRun run;
  std::atomic<std::uint64_t> bytes = 0;
  on_all_ranks(3, [&](Ranks& ranks) {
    at::Tensor own = run.weights.clone();
    Checkpoint checkpoint;
    bytes += checkpoint.add("weights", own).save(dir / "run", {.ranks = &ranks}).bytes;
  });
  CHECK(bytes == size_on_disk(dir / "run"));
}

}  // namespace
}  // namespace optstate::test
