#include <atomic>
#include <fstream>
#include <future>

#include "support/processes.hpp"

namespace optstate::test {
namespace {

Named several_chunks() { return make_params({{"w", {1'000'000}}, {"b", {3}}}); }

// Holds a background save at its first report of progress.
struct Gate {
  SaveOptions options() const {
    return {.max_threads = 1, .progress = [opened = opened, reached = reached](auto, auto) {
              reached->store(true);
              reached->notify_all();
              opened.wait();
              return true;
            }};
  }
  std::promise<void> open;
  std::shared_future<void> opened = open.get_future();
  std::shared_ptr<std::atomic<bool>> reached = std::make_shared<std::atomic<bool>>(false);
};

TEST_CASE("save_async writes the state as it was at the call") {
  const std::string extension = GENERATE(".optstate", ".pt");
  const TempDir dir;
  Trainer trainer(several_chunks(), 2);
  save(dir / ("expected" + extension), trainer.handle);
  Gate gate;
  SaveHandle handle = save_async(dir / ("run" + extension), trainer.handle, gate.options());
  train(trainer.optimizer, trainer.params, 2, 4);
  trainer.optimizer.param_groups()[0].options().set_lr(9);
  CHECK_FALSE(handle.done());
  gate.open.set_value();
  handle.wait();
  CHECK(handle.done());
  CHECK(read_file(dir / ("run" + extension)) == read_file(dir / ("expected" + extension)));
}

TEST_CASE("reused snapshot memory leaves nothing of an earlier save") {
  const TempDir dir;
  save_async(dir / "large", Trainer(several_chunks(), 1).handle).wait();
  const Trainer small(small_params(), 1);
  save_async(dir / "background", small.handle).wait();
  release_snapshot_memory();
  save(dir / "foreground", small.handle);
  CHECK(read_file(dir / "background") == read_file(dir / "foreground"));
}

TEST_CASE("saves to one path land in order") {
  const TempDir dir;
  const Trainer first(several_chunks(), 1);
  const Trainer second(small_params(), 2);
  save(dir / "expected", second.handle);
  Gate gate;
  SaveHandle slow = save_async(dir / "run", first.handle, gate.options());
  auto later = std::async(std::launch::async, [&, background = GENERATE(true, false)] {
    background ? save_async(dir / "./run", second.handle).wait()
               : save(dir / "./run", second.handle);
  });
  CHECK(later.wait_for(std::chrono::milliseconds(200)) == std::future_status::timeout);
  gate.open.set_value();
  later.get();
  slow.wait();
  CHECK(read_file(dir / "run") == read_file(dir / "expected"));
}

TEST_CASE("a background failure reaches wait(), or else the next save") {
  const TempDir dir;
  const Trainer trainer;
  write_file(dir / "no", "");
  SaveHandle handle = save_async(dir / "no/such", trainer.handle);
  CHECK(error_of([&] { handle.wait(); }).code() == Code::io);
  handle = {};
  save(dir / "run", trainer.handle);

  handle = save_async(dir / "no/such", trainer.handle);
  handle = {};
  CHECK_THAT(error_of([&] { (void)save_async(dir / "next", trainer.handle); }).what(),
             ContainsSubstring("next was saved") && ContainsSubstring("no/such"));
  CHECK(read_file(dir / "next") == read_file(dir / "run"));
  save(dir / "run", trainer.handle);
}

TEST_CASE("each of two waiting threads gets the result") {
  const TempDir dir;
  Gate gate;
  SaveHandle handle = save_async(dir / "run", Trainer().handle, gate.options());
  auto first = std::async(std::launch::async, [&] { handle.wait(); });
  auto second = std::async(std::launch::async, [&] { handle.wait(); });
  CHECK(first.wait_for(std::chrono::milliseconds(100)) == std::future_status::timeout);
  CHECK(second.wait_for(std::chrono::milliseconds(0)) == std::future_status::timeout);
  handle.cancel();
  gate.open.set_value();
  CHECK(error_of([&] { first.get(); }).code() == Code::cancelled);
  CHECK(error_of([&] { second.get(); }).code() == Code::cancelled);
}

TEST_CASE("a child cannot use its parent's handle or snapshot, and saves for itself", "[forks]") {
  const TempDir dir;
  const Trainer trainer(several_chunks(), 1);
  Gate gate;
  SaveHandle handle = save_async(dir / "parent", trainer.handle, gate.options());
  gate.reached->wait(false);  // Until then, the save's thread maps memory of its own.
  const auto pages = [] {
    long count = 0;
    std::ifstream("/proc/self/statm") >> count;
    return count;
  };
  const long with_snapshot = pages();
  CHECK(in_child([&] { return (with_snapshot - pages()) * getpagesize() >= 8'000'000; }) == 0);
  CHECK(in_child([&] {
          const bool is_refused = refused_with("belongs to the parent", [&] { handle.wait(); });
          handle = save_async(dir / "child", trainer.handle);
          handle.wait();
          return is_refused;
        }) == 0);
  gate.open.set_value();
  handle.wait();
  CHECK(read_file(dir / "child") == read_file(dir / "parent"));
}

TEST_CASE("exit() waits for a save whose handle is on the stack", "[forks]") {
  const TempDir dir;
  const Trainer trainer(several_chunks(), 1);
  std::fflush(nullptr);
  CHECK(in_child([&]() -> bool {
          const SaveHandle handle =
              save_async(dir / "run", trainer.handle,
                         {.progress = [](auto, auto) { return usleep(20'000), true; }});
          std::exit(0);
        }) == 0);
  CHECK(dir.files() == Names{"run"});
}

TEST_CASE("a callback that saves to the path being written is told that it is busy") {
  const TempDir dir;
  const Trainer trainer;
  std::vector<Code> codes;
  save(dir / "run", trainer.handle, {.progress = [&](auto, auto) {
         codes.push_back(error_of([&] { save(dir / "run", trainer.handle); }).code());
         return true;
       }});
  CHECK(codes.at(0) == Code::busy);
  CHECK(dir.files() == Names{"run"});
}

TEST_CASE("a cancelled save leaves the old file and nothing else") {
  const TempDir dir;
  const Trainer trainer(several_chunks(), 1);
  write_file(dir / "run", "old");
  Gate gate;
  SaveHandle handle = save_async(dir / "run", trainer.handle, gate.options());
  handle.cancel();
  gate.open.set_value();
  CHECK(error_of([&] { handle.wait(); }).code() == Code::cancelled);
  const SaveOptions stop{.progress = [](std::uint64_t done, std::uint64_t) { return done == 0; }};
  CHECK(error_of([&] { save(dir / "run", trainer.handle, stop); }).code() == Code::cancelled);
  CHECK(dir.files() == Names{"run"});
  CHECK(read_file(dir / "run") == "old");
}

TEST_CASE("progress rises to its total, and cannot stop a load that is overwriting") {
  const TempDir dir;
  const Trainer source(several_chunks(), 1);
  save(dir / "run", source.handle);
  Trainer target(several_chunks(), 2);
  std::vector<std::uint64_t> seen;
  std::uint64_t end = 0;
  load(dir / "run", target.handle, {.progress = [&](std::uint64_t done, std::uint64_t total) {
         seen.push_back(done);
         end = total;
         return done <= total / 2;
       }});
  CHECK(std::ranges::is_sorted(seen));
  CHECK(seen.back() == end);
  CHECK(end >= 16'000'000);
  CHECK(frozen(target.handle) == frozen(source.handle));
}

}  // namespace
}  // namespace optstate::test
