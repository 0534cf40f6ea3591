// Fails each OS call and each tensor allocation in turn, under rotation, shards and every format.
#include <c10/core/CPUAllocator.h>

#include "support/failing_os.hpp"
#include "support/run.hpp"

namespace optstate::test {
namespace {

namespace fs = std::filesystem;

std::ptrdiff_t entries_under(const fs::path& path) {
  return std::distance(fs::recursive_directory_iterator(path), {});
}

TEST_CASE("whichever call fails, a sharded save leaves the old checkpoint or the new one") {
  const auto [code, lasting] = GENERATE(Catch::Generators::table<int, bool>(
      {{EIO, false}, {ENOSPC, true}, {EINTR, false}, {kShortTransfer, true}}));
  const Removals removals = code == EIO ? Removals::fail : Removals::work;
  for (int call = 0;; ++call) {
    CAPTURE(code, lasting, call);
    const TempDir dir;
    const auto save_step = [&](std::int64_t step) {
      return on_ranks(2, [&](Ranks& ranks) {
        Run(&ranks).at(step).checkpoint.save(dir / "run", {.ranks = &ranks});
      });
    };
    save_step(1);
    const std::ptrdiff_t descriptors = open_descriptors();
    FailingOs os(call, code, lasting, removals);
    const Names thrown = (detail::ScopedOs(os), save_step(2));
    REQUIRE(thrown[0] == thrown[1]);
    REQUIRE(open_descriptors() == descriptors);
    if (code == EINTR || code == kShortTransfer) REQUIRE(thrown[0].empty());
    Run run;
    run.checkpoint.load(dir / "run");
    const bool in_place = thrown[0].empty() || thrown[0].find("in place") != std::string::npos;
    REQUIRE(run.step == (in_place ? 2 : 1));
    REQUIRE(run.is_exact());
    // Both saves' files stay until the next one if the new manifest could not be synced, or if rank
    // 0 can no longer read the directory. Nor may a lock file be removed by one who lacks the lock.
    const bool reached_commit = thrown[0].empty() || thrown[0].ends_with("(on rank 0)");
    if ((in_place && !thrown[0].empty()) || (reached_commit && lasting && code == ENOSPC) ||
        os.failed_a_removal() || thrown[0].find("taking its lock") != std::string::npos)
      save_step(3);
    REQUIRE(entries_under(dir / "run") == 3);
    if (!os.struck()) break;
  }
}

TEST_CASE("whichever call fails, rotation keeps a checkpoint, and the next run tidies up") {
  const int code = GENERATE(EIO, ENOSPC);
  const bool lasting = GENERATE(false, true);
  Ranks alone({}, 0, 1);
  Ranks* const ranks = GENERATE(false, true) ? &alone : nullptr;
  Run run(ranks);
  for (int call = 0;; ++call) {
    CAPTURE(code, lasting, ranks, call);
    const TempDir dir;
    const DirectoryOptions options{.keep_last = 1, .ranks = ranks};
    CheckpointDirectory(dir / "runs", options).save(1, run.at(1).checkpoint);
    const std::ptrdiff_t tidy = entries_under(dir / "runs");
    FailingOs os(call, code, lasting, Removals::fail);
    std::int64_t least = 1;
    run.at(2);
    try {
      const detail::ScopedOs scoped(os);
      CheckpointDirectory(dir / "runs", options).save(2, run.checkpoint);
      least = 2;
    } catch (const Error& error) {
      REQUIRE(error.code() == Code::io);
    }
    {
      CheckpointDirectory directory(dir / "runs", options);
      const Resumed resumed = directory.resume(run.at(0).checkpoint);
      REQUIRE(resumed.step >= least);
      REQUIRE(found_no_damage(resumed));
      REQUIRE(run.is_exact());
      directory.save(3, run.at(3).checkpoint);
    }
    REQUIRE(entries_under(dir / "runs") == tidy);
    if (!os.struck()) break;
  }
}

TEST_CASE("whichever call fails, a load of any format applies whole or changes nothing") {
  const std::string name = GENERATE("sharded", "run.pt", "run.safetensors");
  const bool lasting = GENERATE(false, true);
  const TempDir dir;
  Ranks alone({}, 0, 1);
  Ranks* const ranks = name == "sharded" ? &alone : nullptr;
  Run(ranks).at(2).checkpoint.save(dir / name, {.ranks = ranks});
  const std::ptrdiff_t descriptors = open_descriptors();
  for (int call = 0;; ++call) {
    CAPTURE(name, lasting, call);
    Run run;
    run.at(1);
    FailingOs os(call, EIO, lasting);
    std::int64_t expected = 1;
    try {
      const detail::ScopedOs scoped(os);
      run.checkpoint.load(dir / name, {.mode = LoadMode::direct});
      expected = 2;
    } catch (const Error& error) {
      REQUIRE(error.code() == Code::io);
    }
    REQUIRE(run.step == expected);
    REQUIRE(run.is_exact());
    REQUIRE(open_descriptors() == descriptors);
    if (!os.struck()) break;
  }
}

// Takes the place of the CPU allocator while it is armed.
class FailingAllocator final : public c10::Allocator {
 public:
  void arm(int first, bool lasting) {
    left_ = first;
    lasting_ = lasting;
    c10::SetCPUAllocator(this, kPriority);
  }
  /// Returns whether any allocation failed.
  bool disarm() {
    c10::SetCPUAllocator(real_, kPriority);
    lasting_ = false;
    return left_.exchange(-2) < 0;
  }

  c10::DataPtr allocate(std::size_t size) override {
    const int left = left_--;
    TORCH_CHECK_WITH(OutOfMemoryError, left > 0 || (left < 0 && !lasting_), "no memory is left");
    return real_->allocate(size);
  }
  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(to, from, size);
  }

 private:
  static constexpr std::uint8_t kPriority = 200;
  c10::Allocator* real_ = c10::GetCPUAllocator();
  std::atomic<int> left_ = 0;
  bool lasting_ = false;
};

TEST_CASE("whichever tensor cannot be allocated, a load changes nothing") {
  static FailingAllocator allocator;  // Tensors keep a pointer to it.
  const bool lasting = GENERATE(false, true);
  const LoadMode mode = GENERATE(LoadMode::direct, LoadMode::automatic);
  const TempDir dir;
  Run().at(2).checkpoint.save(dir / "run");
  int failures = 0;
  for (bool struck = true; struck; failures += struck ? 1 : 0) {
    Run run;
    if (mode == LoadMode::direct) run.at(1);
    const Value before = frozen(run.trainer.handle);
    std::string thrown;
    allocator.arm(failures, lasting);
    try {
      run.checkpoint.load(dir / "run", {.mode = mode});
    } catch (const Error& error) {
      thrown = error.what();
    }
    struck = allocator.disarm();
    if (struck) {
      REQUIRE_THAT(thrown, ContainsSubstring("no memory is left"));
      REQUIRE(frozen(run.trainer.handle) == before);
    } else {
      REQUIRE(run.step == 2);
      REQUIRE(run.is_exact());
    }
  }
  CHECK(failures == 6);  // Two moments of two parameters, and the generator's old and new state.
}

}  // namespace
}  // namespace optstate::test
