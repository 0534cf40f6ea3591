// Saves and loads under a failing operating system, and in awkward surroundings.
#include <fcntl.h>

#include "support/failing_os.hpp"
#include "support/support.hpp"

namespace optstate::test {
namespace {

namespace fs = std::filesystem;

Named two_chunks() { return make_params({{"large", {150'000}}, {"small", {3}}}); }

TEST_CASE("whichever call fails, a save leaves the old file or the new one") {
  const int code = GENERATE(EIO, ENOSPC, EINTR, kShortTransfer);
  const bool lasting = GENERATE(false, true);
  const TempDir dir;
  const Trainer newer(two_chunks(), 2);
  save(dir / "run", newer.handle);
  const std::string new_bytes = read_file(dir / "run");
  fs::create_symlink("run", dir / "latest");
  const std::ptrdiff_t descriptors = open_descriptors();
  for (int call = 0;; ++call) {
    CAPTURE(code, lasting, call);
    write_file(dir / "run", "old");
    FailingOs os(call, code, lasting);
    try {
      const detail::ScopedOs scoped(os);
      save(dir / "latest", newer.handle);
      CHECK(read_file(dir / "run") == new_bytes);
    } catch (const Error& error) {
      CHECK(error.code() == Code::io);
      CHECK(code != kShortTransfer);
      if (code == EINTR) CHECK(lasting);
      const bool renamed = std::string(error.what()).find("in place") != std::string::npos;
      CHECK(read_file(dir / "run") == (renamed ? new_bytes : "old"));
    }
    REQUIRE(dir.files() == Names{"latest", "run"});
    REQUIRE(fs::is_symlink(dir / "latest"));
    REQUIRE(open_descriptors() == descriptors);
    if (!os.struck()) break;
  }
}

TEST_CASE("whichever call fails, a load applies whole, changes nothing, or says it was partial") {
  const int code = GENERATE(EIO, EINTR, kShortTransfer);
  const LoadMode mode = GENERATE(LoadMode::direct, LoadMode::map, LoadMode::in_place);
  const TempDir dir;
  const Trainer source(two_chunks(), 2);
  save(dir / "run", source.handle);
  for (int call = 0;; ++call) {
    CAPTURE(code, mode, call);
    Trainer target(two_chunks(), 1);
    Value expected = frozen(target.handle);
    FailingOs os(call, code, false);
    try {
      const detail::ScopedOs scoped(os);
      load(dir / "run", target.handle, {.mode = mode});
      expected = frozen(source.handle);
    } catch (const Error& error) {
      CHECK(code == EIO);
      if (error.code() == Code::partly_loaded && mode == LoadMode::in_place) continue;
    }
    REQUIRE(frozen(target.handle) == expected);
    if (!os.struck()) break;
  }
}

TEST_CASE("bytes that change between the two passes of in_place are reported") {
  struct SecondReadDiffers : detail::Os {
    ssize_t pread(int fd, void* data, std::size_t size, off_t offset) override {
      const ssize_t count = Os::pread(fd, data, size, offset);
      if (offset == 4096 && ++reads == 2) *static_cast<char*>(data) ^= 1;
      return count;
    }
    int reads = 0;
  } os;
  const TempDir dir;
  Trainer trainer(small_params(), 1);
  save(dir / "run", trainer.handle);
  const detail::ScopedOs scoped(os);
  CHECK(error_of([&] { load(dir / "run", trainer.handle); }).code() == Code::partly_loaded);
}

TEST_CASE("a save syncs the file, renames it, then syncs the directory") {
  struct Recorder : detail::Os {
    int fsync(int fd) override {
      calls.emplace_back(fs::is_directory("/proc/self/fd/" + std::to_string(fd)) ? "sync directory"
                                                                                 : "sync file");
      return Os::fsync(fd);
    }
    int rename(const char* from, const char* to) override {
      calls.emplace_back("rename");
      return Os::rename(from, to);
    }
    Names calls;
  } os;
  const TempDir dir;
  const detail::ScopedOs scoped(os);
  save(dir / "run", Trainer().handle);
  CHECK(os.calls == Names{"sync file", "rename", "sync directory"});
}

TEST_CASE("a file system without O_DIRECT, fallocate or directory sync works") {
  struct Plain : detail::Os {
    static bool refuse(bool refused) {
      if (refused) errno = EINVAL;
      return refused;
    }
    int open(const char* path, int flags, mode_t mode) override {
      return refuse(at_open && (flags & O_DIRECT) != 0) ? -1 : Os::open(path, flags, mode);
    }
    ssize_t pwrite(int fd, const void* data, std::size_t size, off_t offset) override {
      return refuse((fcntl(fd, F_GETFL) & O_DIRECT) != 0) ? -1 : Os::pwrite(fd, data, size, offset);
    }
    int fallocate(int /*fd*/, off_t /*size*/) override { return refuse(true) ? -1 : 0; }
    int fsync(int fd) override {
      return refuse(fs::is_directory("/proc/self/fd/" + std::to_string(fd))) ? -1 : Os::fsync(fd);
    }
    bool at_open = false;
  } os;
  os.at_open = GENERATE(true, false);
  const TempDir dir;
  const Trainer source(make_params({{"w", {1'500'000}}}), 1);
  Trainer target(make_params({{"w", {1'500'000}}}));
  const detail::ScopedOs scoped(os);
  save(dir / "run", source.handle);
  load(dir / "run", target.handle);
  CHECK(frozen(target.handle) == frozen(source.handle));
}

TEST_CASE("a save fails if the file system goes read-only before the new name is durable") {
  struct GoneReadOnly : detail::Os {
    int fsync(int fd) override {
      if (!fs::is_directory("/proc/self/fd/" + std::to_string(fd))) return Os::fsync(fd);
      errno = EROFS;
      return -1;
    }
  } os;
  const TempDir dir;
  const detail::ScopedOs scoped(os);
  CHECK_THAT(error_of([&] { save(dir / "run", Trainer().handle); }).what(),
             ContainsSubstring("may not outlast a power loss") && ContainsSubstring("Read-only"));
}

TEST_CASE("a save follows a symlink, keeps permissions and takes any name") {
  const TempDir dir;
  const std::string name = "ünï code " + std::string(240, 'x');
  write_file(dir / name, "old");
  fs::permissions(dir / name, fs::perms(0640));
  fs::create_symlink(name, dir / "latest");
  Trainer trainer(small_params(), 1);
  save(dir / "latest", trainer.handle);
  CHECK(fs::is_symlink(dir / "latest"));
  CHECK(fs::status(dir / name).permissions() == fs::perms(0640));
  CHECK(load(dir / name, trainer.handle).loaded.size() == 4);
}

TEST_CASE("a path that cannot be used names its cause") {
  const TempDir dir;
  Trainer trainer;
  const auto load_error = [&](const std::string& bytes) {
    write_file(dir / "file", bytes);
    return lines_of(error_of([&] { load(dir / "file", trainer.handle); })).at(0);
  };
  CHECK(load_error("") == "the file is empty");
  CHECK_THAT(load_error("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
             ContainsSubstring("Git LFS pointer"));
  CHECK_THAT(load_error("hello"), ContainsSubstring("not a checkpoint"));
  CHECK_THAT(error_of([&] { load(dir / "absent", trainer.handle); }).what(),
             ContainsSubstring("absent: open failed: No such file"));
  CHECK_THAT(error_of([&] { load(dir / ".", trainer.handle); }).what(),
             ContainsSubstring("it is a directory"));
  write_file(dir / "file", "");
  CHECK_THAT(error_of([&] { save(dir / "file/below", trainer.handle); }).what(),
             ContainsSubstring("a directory"));
}

}  // namespace
}  // namespace optstate::test
