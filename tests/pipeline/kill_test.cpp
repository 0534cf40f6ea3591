// Real processes, ended by SIGKILL while they save.
#include <random>
#include <thread>

#include "support/failing_os.hpp"
#include "support/processes.hpp"
#include "support/run.hpp"

namespace optstate::test {
namespace {

using namespace std::chrono_literals;

TEST_CASE("after 200 SIGKILLs at random moments, every resume is exact", "[forks][soak]") {
  constexpr std::int64_t kRows = 4000;
  const TempDir dir;
  const auto returned = shared_with_children<std::int64_t>();
  const auto saves_begun = shared_with_children<int>();
  std::mt19937 random(1);
  for (int round = 0; round < rounds(200); ++round) {
    const bool in_background = round % 2 == 1;
    const int size = round % 4 < 2 ? 0 : 2 + (round / 4 % 2);
    CAPTURE(round, size);
    *saves_begun = 0;
    {
      Processes processes(size, [&](Ranks* ranks) {
        Run run(ranks, kRows);
        CheckpointDirectory directory(dir / "runs", {.keep_last = 1, .ranks = ranks});
        directory.resume(run.checkpoint);
        for (run.at(run.step + 1);;) {
          ++*saves_begun;
          in_background ? directory.save_async(run.step, run.checkpoint)
                        : void(directory.save(run.step, run.checkpoint));
          run.at(run.step + 1);
          directory.wait();
          if (ranks == nullptr || ranks->rank() == 0) *returned = run.step - 1;
        }
      });
      // However slow the machine, some rounds get past their first save.
      const int begun_before = round % 3 == 0 ? std::max(size, 1) : 0;
      for (int waited = 0; *saves_begun <= begun_before && waited < 60'000; ++waited)
        std::this_thread::sleep_for(1ms);
      std::this_thread::sleep_for(
          std::chrono::microseconds(random() % (size == 0 ? 10'000 : 40'000)));
      REQUIRE(processes.kill_rank(static_cast<int>(random() % std::max(size, 1))));
      // The survivors get a moment to do harm.
      if (size > 0) std::this_thread::sleep_for(5ms);
    }
    Run run(nullptr, kRows);
    const Resumed resumed = CheckpointDirectory(dir / "runs").resume(run.at(0).checkpoint);
    REQUIRE(run.step >= *returned);
    REQUIRE(run.is_exact());
    REQUIRE(found_no_damage(resumed));
  }
  CHECK(*returned > 0);
}

TEST_CASE("killing a rank at any stage of a save leaves the previous checkpoint or the new",
          "[forks]") {
  const int victim = GENERATE(0, 1);
  const TempDir dir;
  int kept_old = 0;
  for (int call = 0;; ++call) {
    CAPTURE(victim, call);
    Ranks alone({}, 0, 1);
    Run(&alone).at(1).checkpoint.save(dir / "run", {.ranks = &alone});
    bool killed = false;
    {
      Processes processes(2, [&](Ranks* ranks) {
        Run run(ranks);
        run.at(2);
        FailingOs os(ranks->rank() == victim ? call : 1'000'000, kKillProcess, false,
                     Removals::fail);
        const detail::ScopedOs scoped(os);
        run.checkpoint.save(dir / "run", {.ranks = ranks});
      });
      killed = processes.wait_for(victim);
      std::this_thread::sleep_for(20ms);
    }
    Run run;
    run.checkpoint.load(dir / "run");
    REQUIRE(run.is_exact());
    REQUIRE(run.step >= (killed ? 1 : 2));
    REQUIRE(run.step <= 2);
    kept_old += run.step == 1 ? 1 : 0;
    if (!killed) break;
  }
  CHECK(kept_old > 10);
}

}  // namespace
}  // namespace optstate::test
