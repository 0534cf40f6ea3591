// Saves and loads through a Storage that is not the local disk.
#include <thread>

#include "support/run.hpp"
#include "support/watched_storage.hpp"

namespace optstate::test {
namespace {

Named large_and_small() {
  return make_params({{"big", {1500, 1024}}, {"w", {40, 30}}, {"b", {7}}});
}

std::string bytes_in(Storage& storage, const std::string& name) {
  const std::shared_ptr<Source> source = storage.open(name);
  std::string bytes(source->size(), '\0');
  source->read(0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

void put_bytes(Storage& storage, const std::string& name, const std::string& bytes) {
  const std::unique_ptr<Sink> sink = storage.create(name, bytes.size());
  sink->write(0, std::as_bytes(std::span(bytes)));
  sink->publish();
}

TEST_CASE("a store gets the bytes that a disk gets, and training goes on exactly from them") {
  const TempDir dir;
  const FileFormat format =
      GENERATE(FileFormat::optstate, FileFormat::torch, FileFormat::safetensors, FileFormat::dcp);
  WatchedStorage storage;
  storage.is_sequential = GENERATE(false, true);
  storage.part_size = storage.is_sequential ? 700'001 : 3 << 20U;
  Trainer<> source(large_and_small(), 2);
  save(dir / "a", source.handle, {.format = format});
  save_async("a", source.handle, {.format = format, .storage = &storage}).wait();
  const std::string inside = format == FileFormat::dcp ? "a/__0_0.distcp" : "a";
  const bool has_same_bytes = bytes_in(storage, inside) == read_file(dir / inside);
  CHECK(has_same_bytes);

  Trainer<> fresh(reversed_copy(source.params));
  Trainer<> live(reversed_copy(source.params));
  live.handle.init_state();
  train(source.optimizer, source.params, 2, 4);
  for (Trainer<>* target : {&fresh, &live}) {
    load("a", target->handle, {.storage = &storage});
    train(target->optimizer, target->params, 2, 4);
    CHECK(weights_of(target->params) == weights_of(source.params));
  }
}

TEST_CASE("a small state is fetched once, also to be loaded in place") {
  const char* const name = GENERATE("a.optstate", "a.safetensors");
  WatchedStorage storage;
  const Trainer<> source(large_and_small(), 2);
  save(name, source.handle, {.storage = &storage});
  Trainer<> live(reversed_copy(source.params), 1);
  storage.bytes_read = 0;
  load(name, live.handle, {.mode = LoadMode::in_place, .storage = &storage});
  CHECK(frozen(live.handle) == frozen(source.handle));
  CHECK(storage.bytes_read < storage.open(name)->size() + 200'000);
}

TEST_CASE("a larger one too, and no request is made once live tensors have changed") {
  WatchedStorage storage;
  const Trainer<> source(make_params({{"w", {9, 1 << 20U}}}), 1);
  save("a", source.handle, {.storage = &storage, .compress = GENERATE(false, true)});
  Trainer<> live(reversed_copy(source.params), 1);
  const at::Tensor moment = live.state("w", "exp_avg").fill_(7);
  std::atomic<bool> has_changed = false;
  storage.before = [&](const std::string&) {
    if (*moment.const_data_ptr<float>() != 7) has_changed = true;
  };
  load("a", live.handle, {.verify_payload = GENERATE(true, false), .storage = &storage});
  CHECK_FALSE(has_changed);
  CHECK(Value(moment) == Value(source.state("w", "exp_avg")));
  CHECK(storage.bytes_read < storage.open("a")->size() + 200'000);
}

TEST_CASE("max_threads sets the number of requests at a time") {
  const auto [threads, expected] = GENERATE(std::pair(0, 8), std::pair(3, 3), std::pair(20, 20));
  WatchedStorage storage;
  storage.part_size = 1 << 20U;
  std::atomic<int> begun = 0;
  std::atomic<int> running = 0;
  std::atomic<int> most = 0;
  storage.before = [&, expected = expected](const std::string& kind) {
    if (kind != "write") return;
    const int now = ++running;
    for (int seen = most; seen < now && !most.compare_exchange_weak(seen, now);) {
    }
    ++begun;
    for (int wait = 0; wait < 5000 && begun < expected; ++wait)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    --running;
  };
  write("a", at::ones({16 << 20U}), {.max_threads = threads, .storage = &storage});
  CHECK(most == expected);
}

TEST_CASE("many small tensors take as few requests as their bytes need") {
  const auto [name, most] =
      GENERATE(std::pair("a.optstate", 6), std::pair("a.pt", 16), std::pair("a.safetensors", 8));
  Map tree;
  for (int i = 0; i < 3000; ++i) tree.insert(std::to_string(i), at::full({500}, i * 1.0));
  WatchedStorage storage;
  write(name, tree, {.storage = &storage});
  CHECK(storage.requests.exchange(0) == 8);  // Five look before it and after it.
  CHECK(read(name, {.storage = &storage}) == Value(tree));
  CHECK(storage.requests <= most);
}

TEST_CASE("a key, and a rank, fetch only their own bytes") {
  WatchedStorage storage;
  const at::Tensor large = at::zeros({4 << 20U});
  write("a", Map{{"first", large}, {"small", at::ones({9})}, {"last", large + 1}},
        {.storage = &storage});
  storage.bytes_read = 0;
  CHECK(read("a", {.key = "small", .storage = &storage}) == Value(at::ones({9})));
  CHECK(storage.bytes_read < 200'000);

  Trainer<> whole(make_params({{"w", {4096, 1024}}}), 1);
  save("b", whole.handle, {.storage = &storage});
  storage.bytes_read = 0;
  on_all_ranks(4, [&](Ranks& ranks) {
    Trainer<> own(
        local_params(whole.params, {chunk_of(whole.params, "w", 0, ranks.rank(), 4)}, ranks));
    load("b", own.handle, {.ranks = &ranks, .storage = &storage});
  });
  CHECK(storage.bytes_read < storage.open("b")->size() + 500'000);
}

TEST_CASE("whichever request fails, the store keeps a whole checkpoint and the run can go on") {
  const int size = GENERATE(0, 2);
  for (std::int64_t failing = 1;; ++failing) {
    WatchedStorage storage;
    storage.part_size = 3000;
    storage.is_sequential = failing % 2 == 0;
    const auto save_step = [&](std::int64_t step) {
      return on_ranks(std::max(size, 1),
                      [&](Ranks& ranks) {
                        Ranks* const used = size == 0 ? nullptr : &ranks;
                        Run run(used);
                        CheckpointDirectory directory(
                            "runs", {.keep_last = 1, .ranks = used, .storage = &storage});
                        directory.resume(run.checkpoint);
                        directory.save(step, run.at(step).checkpoint);
                      })
          .front();
    };
    REQUIRE(save_step(1).empty());
    std::atomic<std::int64_t> count = 0;
    storage.before = [&](const std::string&) {
      if (++count == failing) throw std::runtime_error("the store is down");
    };
    const std::string error = save_step(2);
    storage.before = {};
    if (!error.empty()) CHECK_THAT(error, ContainsSubstring("the store is down"));

    Run run;
    const Resumed resumed =
        CheckpointDirectory("runs", {.storage = &storage}).resume(run.checkpoint);
    CHECK(resumed.step >= (error.empty() ? 2 : 1));
    CHECK(run.is_exact());
    CHECK(found_no_damage(resumed));
    CHECK(save_step(3).empty());
    const auto is_step = [](const std::string& name) {
      return name.find(".optstate") != std::string::npos && !name.ends_with(".set-aside");
    };
    CHECK(std::ranges::count_if(storage.list("runs"), is_step) == 1);
    if (count < failing) break;
  }
}

TEST_CASE("a publish that the store drops fails the save, and nothing older is removed") {
  struct Dropping : WatchedStorage {
    std::unique_ptr<Sink> create(const std::string& name, std::uint64_t size) override {
      const bool drops = !dropped.empty() && name.find(dropped) != std::string::npos;
      return (drops ? memory_storage() : inner)->create(name, size);
    }
    std::string dropped;
  } storage;
  // Two versions have one size, and differ only far from both ends.
  const auto tree = [](int version) {
    const at::Tensor middle = at::zeros({300'000});
    middle[150'000] = version;
    return Value(Map{{"w", middle}});
  };
  const auto [format, dropped] =
      GENERATE(Catch::Generators::table<FileFormat, const char*>({{FileFormat::optstate, "a"},
                                                                  {FileFormat::torch, "a"},
                                                                  {FileFormat::dcp, "__0"},
                                                                  {FileFormat::dcp, ".metadata"}}));
  const WriteOptions options{.format = format, .storage = &storage};
  write("a", tree(1), options);
  storage.dropped = dropped;
  CHECK_THAT(error_of([&] { write("a", tree(2), options); }).what(),
             ContainsSubstring("does not hold it"));
  CHECK(read("a", {.storage = &storage}) == tree(1));
}

TEST_CASE("a store that cannot be asked never looks empty, and no checkpoint is skipped for it") {
  WatchedStorage storage;
  Run run;
  CheckpointDirectory directory("runs", {.storage = &storage});
  for (const std::int64_t step : {1, 2}) directory.save(step, run.at(step).checkpoint);
  const std::string denied = GENERATE("list", "open", "read");
  storage.before = [&](const std::string& kind) {
    if (kind == denied) throw std::runtime_error("access is denied");
  };
  const Error error = error_of([&] { directory.resume(run.checkpoint); });
  CHECK(error.code() == Code::io);
  CHECK_THAT(error.what(), ContainsSubstring("access is denied"));
}

TEST_CASE("a store refuses damage, a missing name, the mode map and a second writer") {
  const std::shared_ptr<Storage> storage = memory_storage();
  Trainer<> trainer(large_and_small(), 1);
  const auto code_of_load = [&](const char* name, LoadMode mode) {
    return error_of([&] { load(name, trainer.handle, {.mode = mode, .storage = storage.get()}); })
        .code();
  };
  save("a", trainer.handle, {.storage = storage.get()});
  CHECK(code_of_load("a", LoadMode::map) == Code::unsupported);
  CHECK(code_of_load("b", LoadMode::direct) == Code::io);
  std::string bytes = bytes_in(*storage, "a");
  bytes[bytes.size() / 2] ^= 1;
  put_bytes(*storage, "a", bytes);
  train(trainer.optimizer, trainer.params, 1, 2);
  const Value before = frozen(trainer.handle);
  CHECK(code_of_load("a", LoadMode::in_place) == Code::damaged);
  CHECK(frozen(trainer.handle) == before);

  const CheckpointDirectory first("runs", {.storage = storage.get()});
  CHECK(error_of([&] { CheckpointDirectory("runs/", {.storage = storage.get()}); }).code() ==
        Code::busy);
}

TEST_CASE("a failed part stops the writers that wait for their turn behind it") {
  WatchedStorage storage;
  storage.is_sequential = true;
  storage.part_size = 1 << 20U;
  storage.before = [](const std::string& kind) {
    if (kind != "write") return;
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    throw std::runtime_error("the pipe is closed");
  };
  CHECK_THAT(error_of([&] { write("a", at::ones({5 << 20U}), {.storage = &storage}); }).what(),
             ContainsSubstring("the pipe is closed"));
  CHECK(storage.inner->open("a") == nullptr);
}

TEST_CASE("a tensor that changes after its checksum was sent fails the save") {
  const char* const name = GENERATE("a.optstate", "a.pt");
  const at::Tensor tensor = at::zeros({1 << 20U});
  WatchedStorage storage;
  storage.is_sequential = true;
  storage.part_size = 4096;
  storage.before = [&](const std::string& kind) {
    if (kind == "write") tensor.data_ptr<float>()[tensor.numel() - 1] = 1;
  };
  CHECK(error_of([&] { write(name, tensor, {.max_threads = 1, .storage = &storage}); }).code() ==
        Code::busy);
  CHECK(storage.inner->open(name) == nullptr);
}

TEST_CASE("a background save keeps a shared storage alive") {
  std::shared_ptr<Storage> storage = memory_storage();
  const std::weak_ptr<Storage> watcher = storage;
  const Trainer<> trainer(large_and_small(), 1);
  std::atomic<bool> is_dropped = false;
  std::shared_ptr<Storage> seen;
  const Progress hold = [&](std::uint64_t, std::uint64_t) {
    while (!is_dropped) std::this_thread::yield();
    seen = watcher.lock();
    return true;
  };
  SaveHandle handle = save_async("a", trainer.handle, {.progress = hold, .storage = storage.get()});
  storage.reset();
  is_dropped = true;
  handle.wait();
  REQUIRE(seen != nullptr);
  CHECK(seen->open("a") != nullptr);
}

}  // namespace
}  // namespace optstate::test
