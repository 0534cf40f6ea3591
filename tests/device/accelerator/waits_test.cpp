#include "accelerator.hpp"

namespace optstate::test {
namespace {

enum class How : std::uint8_t { now, later, overlapped };

bool saves_pending_work(How how) {
  const TempDir dir;
  const Trainer source(params_on(accelerator()), 1);
  const c10::StreamGuard side(side_stream(accelerator()));
  const at::Tensor state = source.state("large", "exp_avg");
  // A scalar on the device would make the call itself wait for the stream.
  Trainer large_only({source.params[0]});
  large_only.handle.load_state_dict(
      source.handle.state_dict(),
      {.mode = LoadMode::map, .allow_unexpected = true, .allow_regrouping = true});
  c10::impl::VirtualGuardImpl(state.device().type()).synchronizeDevice(state.device().index());
  fill_with_ones_late(state);
  if (how == How::now) save(dir / "run", large_only.handle);
  if (how != How::now)
    save_async(dir / "run", large_only.handle, {.overlap = how == How::overlapped}).wait();
  Trainer target({params_on(at::kCPU)[0]});
  load(dir / "run", target.handle);
  side.current_stream().synchronize();
  return is_all(target.state("large", "exp_avg"), 1);
}

TEST_CASE("a save follows the work on the caller's stream") {
  CHECK(saves_pending_work(GENERATE(How::now, How::later, How::overlapped)));
}

TEST_CASE("a load in place follows the work on the caller's stream, and is done on return") {
  const TempDir dir;
  const Trainer source(params_on(at::kCPU), 1);
  save(dir / "run", source.handle);
  Trainer target(params_on(accelerator()), 1);
  const c10::Stream stream = side_stream(accelerator());
  {
    const c10::StreamGuard side(stream);
    fill_with_ones_late(target.state("large", "exp_avg"));
    load(dir / "run", target.handle, {.mode = LoadMode::in_place});
  }
  CHECK(frozen(target.handle) == frozen(source.handle));
  stream.synchronize();
  CHECK(frozen(target.handle) == frozen(source.handle));
}

TEST_CASE("a cancelled load leaves no copy in flight", "[counted]") {
  const TempDir dir;
  save(dir / "run", Trainer(params_on(at::kCPU), 1).handle);
  Trainer target(params_on(accelerator()));
  const LoadOptions options{
      .max_threads = 1, .progress = [](std::uint64_t done, std::uint64_t) { return done == 0; }};
  for (const int index : {0, 1})
    c10::impl::VirtualGuardImpl(accelerator().type()).synchronizeDevice(index);
  simulated_reset();
  CHECK(error_of([&] { load(dir / "run", target.handle, options); }).code() == Code::cancelled);
  CHECK(count("transfers") > 0);
  CHECK(count("pending") == 0);
  CHECK(target.optimizer.state().empty());
}

TEST_CASE("the simulation shows a wait that is left out", "[counted]") {
  const TempDir dir;
  const Trainer source(params_on(at::kCPU), 1);
  save(dir / "run", source.handle);
  Trainer target(params_on(accelerator()));
  {
    const Setting fault("skip_event_waits", 1);
    load(dir / "run", target.handle);
  }
  CHECK((frozen(target.handle) != frozen(source.handle)));
  const Setting fault("skip_stream_waits", 1);
  CHECK_THAT(error_of([] { saves_pending_work(How::overlapped); }).what(),
             ContainsSubstring("was changed while it was being copied"));
}

}  // namespace
}  // namespace optstate::test
