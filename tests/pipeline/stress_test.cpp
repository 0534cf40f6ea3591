// Saves, background saves, resumes, forks, signals, kills and a second reader, mixed at random.
// The model: a resume gives an exact step, between the last that was promised and the last begun.
#include <c10/util/ScopeExit.h>

#include <future>
#include <random>
#include <thread>

#include "support/processes.hpp"
#include "support/run.hpp"

namespace optstate::test {
namespace {

constexpr std::int64_t kStressRows = 30'000;  // Several chunks.

struct DiskModel {
  std::shared_ptr<std::atomic<std::int64_t>> promised = shared_with_children<std::int64_t>();
  std::shared_ptr<std::atomic<std::int64_t>> begun = shared_with_children<std::int64_t>();

  // Throws, since it also runs on other threads and in children.
  void require_resume(CheckpointDirectory& directory, Run& run) const {
    const std::int64_t least = *promised;
    const Resumed resumed = directory.resume(run.checkpoint);
    const std::int64_t step = resumed.step.value_or(0);
    TORCH_CHECK(step >= least, "step ", step, " resumed, and ", least, " was promised");
    TORCH_CHECK(step <= *begun, "step ", step, " resumed, and was never begun");
    if (step != 0) {
      TORCH_CHECK(run.step == step, "step ", step, " holds the state of step ", run.step);
      TORCH_CHECK(run.is_exact(), "step ", step, " is not exact");
    }
    for (const Resumed::Skipped& skipped : resumed.skipped) {
      TORCH_CHECK(skipped.step > least, "a promised step was skipped: ", skipped.error.what());
      TORCH_CHECK(refused_with("no manifest", [&] { throw skipped.error; }), skipped.error.what());
    }
  }
};

std::atomic<bool> was_signalled = false;

class RandomTrainer {
 public:
  RandomTrainer(const std::filesystem::path& path, const DiskModel& model, unsigned seed,
                bool forks)
      : model_(model),
        random_(seed),
        forks_(forks),
        ranks_(random_() % 3 == 0 ? &alone_ : nullptr),
        run_(ranks_, kStressRows),
        directory_(path, {.keep_last = 1 + static_cast<int>(random_() % 2), .ranks = ranks_}) {
    model_.require_resume(directory_, run_);
  }

  void act() {
    switch (random_() % 8) {
      case 0: return save(false);
      case 1:
      case 2: return save(true);
      case 3: return wait_twice();
      case 4: return settle([&] { directory_.wait(); }), model_.require_resume(directory_, run_);
      case 5: return forks_ ? fork_worker() : void();
      case 6: was_signalled = false; return;
      default: std::this_thread::sleep_for(std::chrono::microseconds(random_() % 3000));
    }
  }

  // As a trainer that ends in good order: its last background save counts as promised.
  std::int64_t start_last_save() {
    settle([&] { directory_.wait(); });
    const std::int64_t step = ++*model_.begun;
    directory_.save_async(step, run_.at(step).checkpoint);
    return step;
  }

 private:
  // A signal cancels a save, and nothing else may fail.
  bool settle(const std::function<void()>& call) {
    const std::int64_t pending = std::exchange(pending_, 0);
    try {
      call();
    } catch (const Error& error) {
      for (const Problem& problem : error.problems())
        TORCH_CHECK(problem.code == Code::cancelled, error.what());
      return false;
    }
    *model_.promised = std::max<std::int64_t>(*model_.promised, pending);
    return true;
  }

  void save(bool in_background) {
    const std::int64_t step = ++*model_.begun;
    const Checkpoint& checkpoint = run_.at(step).checkpoint;
    const SaveOptions options{
        .progress = [](auto, auto) { return !was_signalled.exchange(false); }};
    const bool has_returned = settle([&] {
      in_background ? directory_.save_async(step, checkpoint, options)
                    : void(directory_.save(step, checkpoint, options));
    });
    if (has_returned && in_background) pending_ = step;
    if (has_returned && !in_background) *model_.promised = step;
  }

  void wait_twice() {
    settle([&] {
      auto other = std::async(std::launch::async, [&] { directory_.wait(); });
      directory_.wait();
      other.get();
    });
  }

  // As a data loader's worker: it ends without touching what it inherited.
  void fork_worker() const {
    TORCH_CHECK(in_child([] { return usleep(500), true; }) == 0);
  }

  const DiskModel& model_;
  std::mt19937 random_;
  bool forks_;
  Ranks alone_{{}, 0, 1};
  Ranks* ranks_;
  Run run_;
  CheckpointDirectory directory_;
  std::int64_t pending_ = 0;
};

// With no SA_RESTART, so system calls see it too.
auto catching_signals() {
  struct sigaction action{};
  action.sa_handler = [](int) { was_signalled = true; };
  struct sigaction before{};
  sigaction(SIGUSR1, &action, &before);
  return c10::make_scope_exit([before] { sigaction(SIGUSR1, &before, nullptr); });
}

// Resumes as a second reader, and signals the trainer now and then.
void read_beside(const std::filesystem::path& path, const DiskModel& model, pid_t trainer,
                 std::mt19937& random, const std::function<bool()>& goes_on) {
  CheckpointDirectory reader(path, {.read_only = true});
  Run run(nullptr, kStressRows);
  do {
    model.require_resume(reader, run);
    if (random() % 4 == 0) kill(trainer, SIGUSR1);
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 20'000));
  } while (goes_on());
}

TEST_CASE("no promised step is lost among threads, signals and a second reader", "[soak][stress]") {
  const TempDir dir;
  const DiskModel model;
  const auto handling = catching_signals();
  for (int seed = 0; seed < rounds(6); ++seed) {
    CAPTURE(seed);
    auto training = std::async(std::launch::async, [&] {
      RandomTrainer trainer(dir / ".", model, seed, /*forks=*/false);
      for (int i = 0; i < 30; ++i) trainer.act();
      return trainer.start_last_save();
    });
    std::mt19937 random(seed);
    read_beside(dir / ".", model, getpid(), random, [&] {
      return training.wait_for(std::chrono::seconds(0)) == std::future_status::timeout;
    });
    *model.promised = training.get();
    CHECK(CheckpointDirectory(dir / ".").steps().back() == *model.promised);
  }
}

TEST_CASE("no promised step is lost among forks, kills and exits either", "[forks][soak][stress]") {
  const TempDir dir;
  const DiskModel model;
  const auto handling = catching_signals();
  for (int seed = 0; seed < rounds(12); ++seed) {
    CAPTURE(seed);
    std::fflush(nullptr);
    const pid_t child = fork();
    if (child == 0) {
      try {
        RandomTrainer trainer(dir / ".", model, seed, /*forks=*/true);
        for (int i = 0; i < 30; ++i) trainer.act();
        trainer.start_last_save();
        std::exit(0);  // Which destroys nothing on the stack.
      } catch (const std::exception& error) {
        std::fprintf(stderr, "%s\n", error.what());
        _exit(1);
      }
    }
    std::mt19937 random(seed);
    const auto reads_before_kill = seed % 2 == 0 ? random() % 20 : ~0UL;
    int status = -1;
    read_beside(dir / ".", model, child, random, [&, reads = 0UL]() mutable {
      if (reads++ == reads_before_kill) kill(child, SIGKILL);
      return waitpid(child, &status, WNOHANG) == 0;
    });
    REQUIRE((status == 0 || status == SIGKILL));
    if (status == 0) *model.promised = model.begun->load();
    CheckpointDirectory directory(dir / ".");
    Run run(nullptr, kStressRows);
    model.require_resume(directory, run);
  }
  CHECK(*model.promised > 0);
}

}  // namespace
}  // namespace optstate::test
