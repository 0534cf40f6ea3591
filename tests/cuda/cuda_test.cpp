// Skipped without a GPU. tests/cuda/offline.sh runs these against a PyTorch wheel.
#include <c10/core/StreamGuard.h>

#include "support/support.hpp"

namespace optstate::test {
namespace {

void require_gpus(int count) {
  if (static_cast<int>(torch::cuda::device_count()) < count)
    SKIP("needs " << count << " CUDA device(s)");
}

Named params_on(at::Device device) {
  return make_params({{"large", {2001, 1500}}, {"small", {7}}, {"scalar", {}}},
                     at::TensorOptions(at::kFloat).device(device));
}

TEST_CASE("CUDA: a run resumes exactly", "[cuda]") {
  require_gpus(1);
  const TempDir dir;
  Trainer source(params_on(at::kCUDA), 3);
  save(dir / "run", source.handle);
  Trainer target(reversed_copy(source.params), GENERATE(0, 1));
  for (const auto& [name, tensor] : target.params)
    tensor.detach().copy_(param(source.params, name).detach());
  const LoadReport report =
      load(dir / "run", target.handle, {.mode = GENERATE(from_range(kAllModes))});
  CHECK(report.bytes_mapped == 0);
  CHECK(target.state("large", "exp_avg").is_cuda());
  train(source.optimizer, source.params, 3, 6);
  train(target.optimizer, target.params, 3, 6);
  CHECK(weights_of(target.params) == weights_of(source.params));
}

TEST_CASE("CUDA: state follows each live parameter, wherever it was saved", "[cuda]") {
  require_gpus(1);
  const TempDir dir;
  const Trainer source(params_on(GENERATE(at::kCPU, at::kCUDA)), 1);
  save(dir / "run", source.handle);
  Named mixed = params_on(at::kCPU);
  const auto last = static_cast<c10::DeviceIndex>(torch::cuda::device_count() - 1);
  mixed[0].second =
      params_on({at::kCUDA, last})[0].second.detach().t().contiguous().t().requires_grad_();
  mixed[2] = params_on({at::kCUDA, 0})[2];
  Trainer target(mixed);
  load(dir / "run", target.handle, {.mode = GENERATE(from_range(kAllModes))});
  for (const auto& [name, tensor] : mixed) {
    CHECK(target.state(name, "exp_avg").device() == tensor.device());
    CHECK(target.state(name, "exp_avg").strides() == tensor.strides());
  }
  CHECK(frozen(target.handle) == frozen(source.handle));
}

TEST_CASE("CUDA: a save waits for the work on the caller's stream", "[cuda]") {
  require_gpus(1);
  const TempDir dir;
  const Trainer source(params_on(at::kCUDA), 1);
  const at::Tensor state = source.state("large", "exp_avg");
  torch::cuda::synchronize();
  const c10::StreamGuard side(
      c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(state.device()));
  at::Tensor busy = torch::eye(8192, state.options());
  for (int i = 0; i < 20; ++i) busy = busy.mm(busy);
  state.copy_(busy[0][0].expand_as(state));
  if (GENERATE(false, true)) {
    save_async(dir / "run", source.handle).wait();
  } else {
    save(dir / "run", source.handle);
  }
  Trainer target(params_on(at::kCPU));
  load(dir / "run", target.handle);
  CHECK(target.state("large", "exp_avg").eq(1).all().item<bool>());
}

}  // namespace
}  // namespace optstate::test
