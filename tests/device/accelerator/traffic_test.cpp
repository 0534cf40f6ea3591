// What loads and saves cost, counted on the simulated accelerator.
#include "accelerator.hpp"
#include "support/ranks.hpp"

namespace optstate::test {
namespace {

constexpr int kThreads = 2;
constexpr std::int64_t kRingBytes = 8 * kMiB * kThreads;

std::int64_t state_bytes(const Named& params) {
  std::int64_t bytes = 0;
  for (const auto& entry : params) bytes += 2 * entry.second.numel() * entry.second.element_size();
  return bytes;
}

Named alike(int number, std::int64_t size, const std::function<at::Device(int)>& device) {
  Named params;
  for (int i = 0; i < number; ++i)
    params.emplace_back(std::to_string(i), torch::empty({size}, device(i)).requires_grad_());
  return params;
}

void check_traffic(const char* direction, std::int64_t bytes) {
  CHECK(count(direction) == bytes);
  CHECK(count("unpinned") == 0);
  CHECK(count("peak_busy") == 0);
  CHECK(count("peak_pinned") <= kRingBytes + (kMiB / 8));
  CHECK(count("syncs") <= (bytes / (2 * kMiB)) + (4 * kThreads));
}

TEST_CASE("large tensors cross once, through one ring, with no device memory but their own",
          "[counted]") {
  const TempDir dir;
  const auto path = dir / GENERATE("run.optstate", "run.pt", "run.safetensors");
  Trainer source(alike(3, 4 * kMiB, [](int) { return accelerator(); }));
  source.handle.init_state();
  const std::int64_t bytes = state_bytes(source.params);
  simulated_reset();
  save(path, source.handle, {.max_threads = kThreads});
  check_traffic("bytes_out", bytes);
  Trainer target(source.params);
  simulated_reset();
  const std::int64_t before = count("memory");
  load(path, target.handle, {.max_threads = kThreads});
  check_traffic("bytes_in", bytes);
  // In other formats a tensor's first and last bytes share their chunk, and travel packed.
  CHECK(count("peak_memory") - before <= bytes + (path.extension() == ".optstate" ? 0 : kMiB));
  CHECK(count("calls", 0) == 0);
}

TEST_CASE("small tensors travel together, also to two devices in turn", "[counted]") {
  const TempDir dir;
  constexpr int kParams = 2000;
  const int devices = GENERATE(1, 2);
  const Named params = alike(kParams, 1000, [&](int i) { return accelerator(1 - (i % devices)); });
  Trainer host(alike(kParams, 1000, [](int) { return at::kCPU; }));
  for (const auto& entry : host.params) entry.second.detach().uniform_();
  train(host.optimizer, host.params, 0, 1);
  save(dir / "run", host.handle);
  Trainer target(params);
  const std::int64_t before = count("memory");
  for (const LoadMode mode : {LoadMode::direct, LoadMode::in_place}) {
    simulated_reset();
    load(dir / "run", target.handle, {.mode = mode, .max_threads = kThreads});
    check_traffic("bytes_in", state_bytes(params));
    CHECK(count("transfers") < 2 * kParams / 100);
    CHECK(count("peak_memory") - before <= state_bytes(params) + kRingBytes);
  }
  simulated_reset();
  const bool overlap = GENERATE(false, true);
  save_async(dir / "again", target.handle, {.max_threads = kThreads, .overlap = overlap}).wait();
  // With overlap, a byte for each of these tensors says that it has not changed.
  check_traffic("bytes_out", state_bytes(params) + (overlap ? 2 * kParams : 0));
  CHECK(count("transfers") < 2 * kParams / 100);
  CHECK((count("calls", 0) > 0) == (devices == 2));
  CHECK((read_file(dir / "again") == read_file(dir / "run")));
}

TEST_CASE("a reshard by columns stays on the pinned path, and sends only its own bytes",
          "[counted]") {
  const TempDir dir;
  const Named whole = make_params({{"w", {2000, 1400}}}, accelerator());
  save(dir / "run", Trainer(whole, 1).handle);
  Ranks alone({}, 0, 1);
  const Slices half{chunk_of(whole, "w", 1, 0, 2), chunk_of(whole, "w", 1, 1, 2)};
  Trainer trainer(local_params(whole, half, alone));
  simulated_reset();
  load(dir / "run", trainer.handle, {.max_threads = kThreads, .ranks = &alone});
  check_traffic("bytes_in", state_bytes(whole));
}

TEST_CASE("replicas are compared where they are, and cross once in all", "[counted]") {
  const TempDir dir;
  const Trainer host(make_params({{"w", {1024, 1025}}}), 1);
  const auto save_replicas = [&](Ranks& ranks, bool drifts) {
    const at::Device device = ranks.rank() < 2 ? accelerator(ranks.rank()) : at::kCPU;
    Trainer replica(make_params({{"w", {1024, 1025}}}, device));
    replica.handle.load_state_dict(host.handle.state_dict());
    if (drifts && ranks.rank() == 1) replica.state("w", "exp_avg")[500].slice(0, 0, 2).neg_();
    save(dir / "run", replica.handle, {.ranks = &ranks});
  };
  simulated_reset();
  on_all_ranks(2, [&](Ranks& ranks) { save_replicas(ranks, false); });
  CHECK(count("bytes_out") < state_bytes(host.params) + (kMiB / 8));
  on_all_ranks(3, [&](Ranks& ranks) { save_replicas(ranks, false); });
  CHECK_THAT(error_on_all_ranks(2, [&](Ranks& ranks) { save_replicas(ranks, true); }),
             ContainsSubstring("differs between ranks 0 and 1"));
}

TEST_CASE("a state ten times as large needs no more pinned memory", "[counted]") {
  const TempDir dir;
  std::vector<std::int64_t> peaks;
  for (const int number : {1, 10}) {
    Trainer trainer(alike(number, 2 * kMiB, [](int) { return accelerator(); }));
    trainer.handle.init_state();
    simulated_reset();
    save_async(dir / "run", trainer.handle, {.max_threads = 1}).wait();
    load(dir / "run", trainer.handle, {.max_threads = 1});
    peaks.push_back(count("peak_pinned"));
  }
  CHECK(peaks == std::vector{8 * kMiB, 8 * kMiB});
}

TEST_CASE("a full device refuses new state and changes nothing, but saves and loads in place",
          "[counted]") {
  const TempDir dir;
  const Trainer source(params_on(at::kCPU), 2);
  save(dir / "run", source.handle);
  Trainer target(params_on(accelerator()), 1);
  const Value before = frozen(target.handle);
  const std::int64_t memory = count("memory");
  {
    const Setting full("capacity", memory + (13 * kMiB));
    CHECK_THAT(
        error_of([&] { load(dir / "run", target.handle, {.mode = LoadMode::direct}); }).what(),
        ContainsSubstring("out of memory"));
  }
  CHECK(count("memory") == memory);
  CHECK(frozen(target.handle) == before);
  const Setting full("capacity", memory);
  load(dir / "run", target.handle);
  save_async(dir / "again", target.handle, {.overlap = GENERATE(false, true)}).wait();
  CHECK((read_file(dir / "again") == read_file(dir / "run")));
}

TEST_CASE("a full device saves and loads tensors that are strided, cast or conjugated",
          "[counted]") {
  const TempDir dir;
  const at::Tensor numbers = torch::randn({40, 30}, at::kComplexFloat);
  const auto forms_of = [](const at::Tensor& tensor) {
    const auto there = [&] { return tensor.to(accelerator()); };
    return std::vector{there().slice(1, 0, 7), there().select(1, 3), there().t().slice(0, 1, 9),
                       there().conj()};
  };
  std::vector<at::Tensor> saved = forms_of(numbers);
  std::vector<at::Tensor> loaded = forms_of(torch::zeros_like(numbers));
  torch::nn::Module narrow;
  torch::nn::Module wide;
  const at::Tensor weight = narrow.register_parameter("w", torch::randn({30, 40}));
  const at::Tensor cast =
      wide.register_parameter("w", torch::zeros({30, 40}, at::kDouble).to(accelerator()));
  {
    const Setting full("capacity", count("memory", 1));
    Checkpoint().add("all", saved).add("model", narrow).save(dir / "run");
    Checkpoint()
        .add("all", loaded)
        .add("model", wide)
        .load(dir / "run", {.mode = LoadMode::in_place, .allow_casts = true});
  }
  for (std::size_t i = 0; i < saved.size(); ++i) CHECK(loaded[i].cpu().equal(saved[i].cpu()));
  CHECK(cast.detach().cpu().equal(weight.to(at::kDouble)));
}

}  // namespace
}  // namespace optstate::test
