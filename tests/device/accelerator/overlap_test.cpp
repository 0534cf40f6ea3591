#include <barrier>
#include <thread>

#include "accelerator.hpp"
#include "support/ranks.hpp"

namespace optstate::test {
namespace {

TEST_CASE("overlapped saves take one stream, and a few threads that sleep", "[counted]") {
  const TempDir dir;
  const Trainer trainer(params_on(accelerator()), 1);
  save_async(dir / "run", trainer.handle, {.overlap = true}).wait();
  simulated_reset();
  SaveHandle handle;
  {
    const Setting slow("pause", 60'000);
    handle = save_async(dir / "run", trainer.handle, {.overlap = true});
    const auto start = std::chrono::steady_clock::now();
    while (count("queries") == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    const std::int64_t queries = count("queries");
    const auto waited = (std::chrono::steady_clock::now() - start) / std::chrono::milliseconds(1);
    CHECK(queries < 4 * (waited + 100));
  }
  handle.wait();
  CHECK(count("peak_busy") == 0);
  CHECK(count("threads") <= 4);
  CHECK(count("streams") == 0);
}

TEST_CASE("a change that compiled code counts on one rank fails an overlapped save on all",
          "[counted]") {
  const TempDir dir;
  std::barrier have_started(2, []() noexcept { simulated_set("pause", 0); });
  const Setting slow("pause", 60'000);
  const std::string error = error_on_all_ranks(2, [&](Ranks& ranks) {
    const Trainer trainer(make_params({{"w", {5, 3}}}, accelerator()), 1);
    SaveHandle save = save_async(dir / "run", trainer.handle, {.ranks = &ranks, .overlap = true});
    if (ranks.rank() == 1) trainer.state("w", "exp_avg").unsafeGetTensorImpl()->bump_version();
    have_started.arrive_and_wait();
    save.wait();
  });
  CHECK_THAT(error,
             ContainsSubstring("w: exp_avg was changed while it was being copied (on rank 1)"));
  CHECK_FALSE(std::filesystem::exists(dir / "run" / "manifest.optstate"));
}

TEST_CASE("the simulation counts a thread that spins", "[counted]") {
  const at::Tensor tensor = torch::ones({3}).to(accelerator());
  simulated_reset();
  CHECK(is_all(tensor, 1));
  CHECK(count("peak_busy") == 1);
}

}  // namespace
}  // namespace optstate::test
