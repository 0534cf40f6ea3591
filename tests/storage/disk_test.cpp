// What a save to a disk leaves behind and keeps, also where the disk is a mounted store.
#include <unistd.h>

#include <csignal>

#include "storage/posix/os.hpp"
#include "storage/posix/temporary_name.hpp"
#include "support/processes.hpp"
#include "support/ranks.hpp"

namespace optstate::test {
namespace {

namespace fs = std::filesystem;

TEST_CASE("a save removes the files of killed saves, and never that of a live one", "[forks]") {
  const TempDir dir;
  const auto begin_save = [&] { return local_storage().create(dir / "run", 1); };
  const std::unique_ptr<Sink> live = begin_save();
  live->write(0, std::as_bytes(std::span("x", 1)));
  fs::last_write_time(dir / dir.files().at(0),
                      fs::file_time_type::clock::now() - std::chrono::days(2));
  for (int i = 0; i < 3; ++i) {
    in_child([&] {
      const std::unique_ptr<Sink> killed = begin_save();
      return std::raise(SIGKILL) == 0;
    });
    CHECK(dir.files().size() == 2);
  }
  write(dir / "run", 1);
  live->publish();
  CHECK(dir.files() == Names{"run"});
  CHECK(read_file(dir / "run") == "x");
}

TEST_CASE("a file from another host or release goes only once it has long been left alone") {
  const TempDir dir;
  const std::string writer = GENERATE("", "00000000000001000001-");
  const std::string ending = ".optstate-tmp-" + writer + "0123456789abcdef";
  for (const char* stem : {".other", ".run"}) write_file(dir / (stem + ending), "torn");
  write(dir / "run", 1);
  CHECK(dir.files().size() == 3);
  for (const std::string& name : dir.files())
    fs::last_write_time(dir / name, fs::file_time_type::clock::now() - std::chrono::hours(2));
  write(dir / "run", 2);
  CHECK(dir.files() == Names{".other" + ending, "run"});
}

TEST_CASE("a killed save's file goes although another process now has its id") {
  const TempDir dir;
  std::string name = detail::temporary_for(dir / "run");
  char& last_digit_of_start = name[name.size() - 18];
  last_digit_of_start = last_digit_of_start == '1' ? '2' : '1';
  write_file(name, "torn");
  write(dir / "run", 1);
  CHECK(dir.files() == Names{"run"});
}

std::vector<fs::path> files_at(const fs::path& path) {
  if (!fs::is_directory(path)) return {path};
  return {fs::directory_iterator(path), fs::directory_iterator()};
}

TEST_CASE("a save over one file, or a sharded or DCP checkpoint, keeps mode and group") {
  struct Stranger : detail::Os {
    int fchgrp(int fd, gid_t group) override {
      errno = EPERM;
      return is_member ? Os::fchgrp(fd, group) : -1;
    }
    bool is_member = true;
  } os;
  os.is_member = GENERATE(true, false);
  const int form = GENERATE(0, 1, 2);
  const TempDir dir;
  const auto save_run = [&] {
    if (form < 2)
      return write(dir / "run", Map{{"step", 1}},
                   {.format = form == 0 ? FileFormat::optstate : FileFormat::dcp});
    on_all_ranks(2, [&](Ranks& ranks) {
      std::int64_t step = 1;
      Checkpoint().add("step", step).save(dir / "run", {.ranks = &ranks});
    });
  };
  // Only root, or a member of several groups, has another group to give.
  std::vector<gid_t> groups(256, ::getuid() == 0 ? 4321 : ::getegid());
  REQUIRE(::getgroups(255, groups.data()) >= 0);
  const auto other = std::ranges::find_if(groups, [](gid_t each) { return each != ::getegid(); });
  const gid_t group = other == groups.end() ? ::getegid() : *other;
  save_run();
  for (const fs::path& file : files_at(dir / "run")) {
    REQUIRE(::chown(file.c_str(), ::getuid(), group) == 0);
    fs::permissions(file, fs::perms(0640));
  }
  const detail::ScopedOs scoped(os);
  save_run();
  const bool is_kept = os.is_member || group == ::getegid();
  for (const fs::path& file : files_at(dir / "run")) {
    struct stat status{};
    REQUIRE(::stat(file.c_str(), &status) == 0);
    CHECK((status.st_mode & 0777U) == (is_kept ? 0640 : 0600));
    CHECK(status.st_gid == (is_kept ? group : ::getegid()));
  }
}

TEST_CASE("a mount that has no rename, or ignores one, refuses a save and keeps the old file") {
  struct Mount : detail::Os {
    int rename(const char* /*from*/, const char* /*to*/) override {
      errno = ENOSYS;
      return result;
    }
    int result = 0;
  } os;
  os.result = GENERATE(0, -1);
  const TempDir dir;
  write(dir / "run", 1);
  const detail::ScopedOs scoped(os);
  const Error error = error_of([&] { write(dir / "run", 2); });
  CHECK(error.code() == Code::unsupported);
  CHECK_THAT(error.what(), ContainsSubstring("save to the store's URL"));
  CHECK(read(dir / "run") == 1);
  CHECK(dir.files() == Names{"run"});
}

TEST_CASE("where SMB removes an open file and fails to replace it, the new checkpoint is kept") {
  struct Smb : detail::Os {
    int rename(const char* from, const char* to) override {
      if (Os::unlink(to) != 0) return Os::rename(from, to);
      errno = ENOENT;
      return -1;
    }
  } os;
  const bool is_sharded = GENERATE(false, true);
  const TempDir dir;
  const Ranks alone({}, 0, 1);
  std::int64_t step = 1;
  Checkpoint checkpoint;
  const auto save_run = [&] {
    checkpoint.save(dir / "run", {.ranks = is_sharded ? &alone : nullptr});
  };
  checkpoint.add("step", step);
  const detail::ScopedOs scoped(os);
  save_run();
  step = 2;
  const std::string lost = dir / (is_sharded ? "run/manifest.optstate" : "run");
  CHECK_THAT(error_of(save_run).what(), ContainsSubstring("the new one is " + lost + ".new"));
  fs::rename(lost + ".new", lost);
  step = 0;
  checkpoint.load(dir / "run");
  CHECK(step == 2);
}

}  // namespace
}  // namespace optstate::test
