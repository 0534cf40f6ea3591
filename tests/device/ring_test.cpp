// The accelerator path, run on CPU tensors whose copies complete as late as they may.
#include <c10/util/ScopeExit.h>

#include <deque>
#include <mutex>

#include "device/streams.hpp"
#include "support/support.hpp"

namespace optstate::test {
namespace {

struct Traffic {
  std::size_t pinned_bytes = 0;
  std::size_t copies = 0;
  std::size_t most_pending = 0;
  std::size_t abandoned = 0;
};

// Like a stream, it runs copies in order, but only when a fence behind them is awaited.
class LateStreams : public detail::Streams {
 public:
  explicit LateStreams(Traffic& traffic) : traffic_(traffic) {}
  ~LateStreams() override { traffic_.abandoned += pending_.size(); }

  bool is_staged(const at::Tensor& /*tensor*/) const override { return true; }

  at::Tensor allocate_pinned(std::size_t bytes) override {
    const std::scoped_lock lock(mutex_);
    traffic_.pinned_bytes += bytes;
    return torch::empty({static_cast<std::int64_t>(bytes)}, at::kByte);
  }

  void copy(const at::Tensor& to, const at::Tensor& from) override {
    const std::scoped_lock lock(mutex_);
    pending_.emplace_back(to, from);
    ++traffic_.copies;
    traffic_.most_pending = std::max(traffic_.most_pending, pending_.size());
  }

  Wait fence() override {
    const std::scoped_lock lock(mutex_);
    return [this, until = completed_ + pending_.size()] {
      const std::scoped_lock waiting(mutex_);
      for (; completed_ < until; ++completed_, pending_.pop_front())
        pending_.front().first.copy_(pending_.front().second);
    };
  }

 private:
  Traffic& traffic_;
  std::mutex mutex_;
  std::deque<std::pair<at::Tensor, at::Tensor>> pending_;
  std::size_t completed_ = 0;
};

Traffic with_late_streams(const std::function<void()>& action) {
  Traffic traffic;
  auto real = std::exchange(detail::streams_factory(),
                            [&] { return std::make_unique<LateStreams>(traffic); });
  const auto restore = c10::make_scope_exit([&] { detail::streams_factory() = real; });
  action();
  return traffic;
}

Named ring_params(bool transposed) {
  Named params = make_params({{"large", {2001, 1500}}, {"small", {7}}, {"medium", {40'000}}});
  if (transposed)
    params[0].second = params[0].second.detach().t().contiguous().t().requires_grad_();
  return params;
}

TEST_CASE("loading through the ring waits for each slot, and holds no full copy") {
  const TempDir dir;
  const Trainer source(ring_params(false), 1);
  save(dir / "run", source.handle);
  Trainer target(ring_params(GENERATE(false, true)), GENERATE(0, 2));
  const int threads = GENERATE(1, 2);
  const Traffic traffic =
      with_late_streams([&] { load(dir / "run", target.handle, {.max_threads = threads}); });
  CHECK(frozen(target.handle) == frozen(source.handle));
  CHECK(traffic.most_pending >= 2);
  CHECK(traffic.abandoned == 0);
  CHECK(traffic.pinned_bytes < std::filesystem::file_size(dir / "run") / 2);
}

TEST_CASE("saving through the ring writes the same bytes") {
  const TempDir dir;
  const Trainer source(ring_params(GENERATE(false, true)), 1);
  save(dir / "plain", source.handle);
  const Traffic traffic = with_late_streams([&] {
    save(dir / "staged", source.handle);
    save_async(dir / "background", source.handle).wait();
  });
  CHECK(traffic.copies > 40);
  CHECK(read_file(dir / "staged") == read_file(dir / "plain"));
  CHECK(read_file(dir / "background") == read_file(dir / "plain"));
}

TEST_CASE("a cancelled load leaves no copy in flight") {
  const TempDir dir;
  save(dir / "run", Trainer(ring_params(false), 1).handle);
  Trainer target(ring_params(false));
  const LoadOptions options{
      .max_threads = 1, .progress = [](std::uint64_t done, std::uint64_t) { return done == 0; }};
  const Traffic traffic = with_late_streams([&] {
    CHECK(error_of([&] { load(dir / "run", target.handle, options); }).code() == Code::cancelled);
  });
  CHECK(traffic.copies > 0);
  CHECK(traffic.abandoned == 0);
  CHECK(target.optimizer.state().empty());
}

}  // namespace
}  // namespace optstate::test
