// Sets of files under failing calls, kills and power losses: a framework's folder, and DCP's.
#include <climits>
#include <thread>

#include "formats/folder/file_list.hpp"
#include "sharding/folder_save.hpp"
#include "storage/posix/file.hpp"
#include "support/failing_os.hpp"
#include "support/power_loss_os.hpp"
#include "support/processes.hpp"
#include "support/ranks.hpp"

namespace optstate::test {
namespace {

using Contents = std::map<std::string, std::string>;

// For the saves around the one that is tested, whose thousands of syncs would only take time.
struct NeverSyncs : detail::Os {
  int fsync(int /*fd*/) override { return 0; }
  detail::ScopedOs scoped{*this};
};

// Each version drops a file, adds one, and changes the others. Rank 1 has only its random state.
Contents files_of_version(int version, int size) {
  const std::string text = std::to_string(version);
  Contents files{{"weights", "weights " + text}, {"sub/deep/state", text}, {"only-" + text, "x"}};
  for (int rank = 0; rank < size; ++rank) files["random-" + std::to_string(rank)] = "seed " + text;
  return files;
}

// As a framework writes: in place, and with no sync.
void write_unsynced(const std::filesystem::path& folder, const std::string& name,
                    const std::string& bytes) {
  std::filesystem::path path = folder;
  for (const auto& step : std::filesystem::path(name).parent_path())
    detail::os().mkdir((path /= step).c_str());
  detail::File::create(folder / name, 0666)->write(0, std::as_bytes(std::span(bytes)));
}

void save_version(const std::filesystem::path& folder, int version, const Ranks* ranks = nullptr,
                  std::optional<std::chrono::milliseconds> patience = {}) {
  const int rank = ranks != nullptr ? ranks->rank() : 0;
  detail::FolderSave save(folder, folder.parent_path(), "", {ranks, "state", 0, patience});
  for (const auto& [name, bytes] : files_of_version(version, rank + 1)) {
    if (rank == 0 || name == "random-" + std::to_string(rank))
      write_unsynced(save.staged(), name, bytes);
  }
  save.finish({});
}

// The version that a load would get: 0 for no folder, and -1 for a mixture.
int version_in(const std::filesystem::path& folder, int size = 1) {
  if (!std::filesystem::exists(folder)) return 0;
  detail::require_intact_folder(folder);
  Contents found;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) found[entry.path().lexically_relative(folder)] = read_file(entry);
  }
  found.erase("notes");
  // Files that gather there are not yet committed.
  std::erase_if(found, [](const auto& file) { return file.first.starts_with("_optstate-ready"); });
  if (found.erase("optstate.json") == 0) return -1;
  for (int version = 1; version <= 3; ++version) {
    if (found == files_of_version(version, size)) return version;
  }
  return -1;
}

TEST_CASE("whichever call fails, a folder's save leaves the old checkpoint or the new one") {
  const auto [code, lasting] =
      GENERATE(Catch::Generators::table<int, bool>({{EIO, false}, {ENOSPC, true}, {EINTR, false}}));
  const int old = GENERATE(0, 1);
  NeverSyncs quickly;
  for (int call = 0;; ++call) {
    CAPTURE(code, lasting, old, call);
    const TempDir dir;
    if (old == 1) save_version(dir / "state", 1);
    if (old == 1) write_file(dir / "state/notes", "mine");
    const std::ptrdiff_t descriptors = open_descriptors();
    FailingOs os(call, code, lasting, Removals::fail);
    int least = old;
    try {
      detail::FolderSave save(dir / "state", dir / "", "", {nullptr, "", 0, {}});
      for (const auto& [name, bytes] : files_of_version(2, 1))
        write_unsynced(save.staged(), name, bytes);
      const detail::ScopedOs scoped(os);
      save.finish({});
      save.close();
      least = 2;
    } catch (const Error& error) {
      REQUIRE(error.code() == Code::io);
      REQUIRE(code != EINTR);
    }
    REQUIRE(open_descriptors() == descriptors);
    const int found = version_in(dir / "state");
    REQUIRE((found == least || found == 2));
    save_version(dir / "state", 3);
    REQUIRE(version_in(dir / "state") == 3);
    REQUIRE(dir.files() == Names{"state"});
    if (old == 1) REQUIRE(read_file(dir / "state/notes") == "mine");
    if (!os.struck()) break;
  }
}

TEST_CASE("a kill at any call of a folder's save is repaired by the next load or save", "[forks]") {
  const bool loads_first = GENERATE(false, true);
  NeverSyncs quickly;
  std::set<int> seen;
  for (int call = 0, status = 1; status != 0; ++call) {
    CAPTURE(loads_first, call);
    const TempDir dir;
    save_version(dir / "state", 1);
    status = in_child([&] {
      FailingOs os(call, kKillProcess, false, Removals::fail);
      const detail::ScopedOs scoped(os);
      save_version(dir / "state", 2);
      return true;
    });
    REQUIRE((status == 0 || WTERMSIG(status) == SIGKILL));
    if (loads_first) seen.insert(version_in(dir / "state"));
    save_version(dir / "state", 3);
    REQUIRE(version_in(dir / "state") == 3);
    REQUIRE(dir.files() == Names{"state"});
  }
  if (loads_first) CHECK(seen == std::set{1, 2});
}

TEST_CASE("a power loss leaves a set's old files or its new, and the new once save has returned",
          "[soak]") {
  const int size = GENERATE(0, 1, 2);  // 0 stands for a DCP checkpoint.
  const TempDir dir;
  std::filesystem::create_directory(dir / "root");
  PowerLossOs os(dir / "root");
  std::vector<std::size_t> returned_at;
  for (const int version : {1, 2, 3}) {
    const detail::ScopedOs scoped(os);
    if (size == 0) {
      write(dir / "root/state", Map{{"w", at::full({2}, version)}}, {.format = FileFormat::dcp});
    } else {
      on_all_ranks(size, [&](Ranks& ranks) { save_version(dir / "root/state", version, &ranks); });
    }
    returned_at.push_back(os.now());
  }
  check_old_or_new_survives(os, returned_at, [&](const std::filesystem::path& root) {
    try {
      if (size > 0) return version_in(root / "state", size);
      if (!std::filesystem::exists(root / "state/.metadata")) return 0;
      return read(root / "state", {.key = "w"}).as<at::Tensor>()[0].item<int>();
    } catch (const Error&) {
      return -1;
    }
  });
}

TEST_CASE("whichever call fails, a DCP save leaves the old checkpoint or the new one") {
  const auto tree = [](int version) { return Value(Map{{"w", at::full({2}, version)}}); };
  NeverSyncs quickly;
  for (int call = 0;; ++call) {
    CAPTURE(call);
    const TempDir dir;
    write(dir / "run", tree(1), {.format = FileFormat::dcp});
    FailingOs os(call, EIO, false, Removals::fail);
    bool is_in_place = true;
    try {
      const detail::ScopedOs scoped(os);
      write(dir / "run", tree(2), {.format = FileFormat::dcp});
    } catch (const Error& error) {
      is_in_place = std::string(error.what()).find("in place") != std::string::npos;
    }
    REQUIRE(read(dir / "run") == tree(is_in_place ? 2 : 1));
    write(dir / "run", tree(3), {.format = FileFormat::dcp});
    REQUIRE(std::distance(std::filesystem::directory_iterator(dir / "run"), {}) == 2);
    if (!os.struck()) break;
  }
}

TEST_CASE("a rename that cannot replace its target fails the save, and loses no file") {
  // As on SMB, while another program has the target open.
  struct Busy : detail::Os {
    int rename(const char* from, const char* to) override {
      if (!std::string_view(to).ends_with("/state/weights")) return Os::rename(from, to);
      Os::unlink(to);
      errno = ENOENT;
      return -1;
    }
  } os;
  const TempDir dir;
  save_version(dir / "state", 1);
  {
    const detail::ScopedOs scoped(os);
    CHECK(error_of([&] { save_version(dir / "state", 2); }).code() == Code::io);
  }
  CHECK(version_in(dir / "state") == 2);
}

TEST_CASE("where no folder can be renamed, a kill leaves one whole checkpoint", "[forks]") {
  struct MountedBucket : FailingOs {
    using FailingOs::FailingOs;
    int fsync(int /*fd*/) override { return 0; }
    int rename(const char* from, const char* to) override {
      if (!std::filesystem::is_directory(from)) return FailingOs::rename(from, to);
      errno = EMFILE;
      return -1;
    }
  } quiet(INT_MAX, EIO, false);
  const detail::ScopedOs mounted(quiet);
  std::set<int> seen;
  for (int call = 0, status = 1; status != 0; call += 3) {  // Most calls only look.
    CAPTURE(call);
    const TempDir dir;
    save_version(dir / "state", 1);
    status = in_child([&] {
      MountedBucket os(call, kKillProcess, false, Removals::fail);
      const detail::ScopedOs scoped(os);
      save_version(dir / "state", 2);
      return true;
    });
    REQUIRE((status == 0 || WTERMSIG(status) == SIGKILL));
    seen.insert(version_in(dir / "state"));
    save_version(dir / "state", 3);
    REQUIRE(version_in(dir / "state") == 3);
    REQUIRE(!std::filesystem::exists(dir / "state/_optstate-ready"));
    detail::move_files({"state"}, dir / "", dir / "trash");
    REQUIRE(dir.files() == Names{"trash"});
  }
  CHECK(seen == std::set{1, 2});
}

TEST_CASE("a folder's leader waits once for a rank that never comes, and the ranks stay in step") {
  const TempDir dir;
  on_all_ranks(2, [&](Ranks& ranks) {
    if (ranks.rank() == 0) {
      save_version(dir / "state", 1, &ranks, std::chrono::milliseconds(20));
      save_version(dir / "state", 2, &ranks, std::chrono::hours(1));
    }
    Checkpoint checkpoint;
    std::int64_t step = 1;
    checkpoint.add("step", step).save(dir / "sharded", {.ranks = &ranks});
  });
  CHECK(version_in(dir / "state") == 2);
}

TEST_CASE("a rank that comes late adds its files to the folder") {
  const TempDir dir;
  on_all_ranks(2, [&](Ranks& ranks) {
    while (ranks.rank() == 1 && !std::filesystem::exists(dir / "state")) std::this_thread::yield();
    save_version(dir / "state", 1, &ranks, std::chrono::milliseconds(20));
  });
  CHECK(version_in(dir / "state", 2) == 1);
  CHECK(dir.files() == Names{"state"});
}

TEST_CASE("a leader that cannot even stage its files fails the other ranks") {
  const TempDir dir;
  write_file(dir / "file", "");
  const Names thrown = on_ranks(2, [&](Ranks& ranks) {
    const std::filesystem::path home = dir / (ranks.rank() == 0 ? "file" : "");
    detail::FolderSave(dir / "state", home, "", {&ranks, "state", 0, {}}).finish({});
  });
  CHECK_THAT(thrown[0], ContainsSubstring("ot a directory"));
  CHECK_THAT(thrown[1], ContainsSubstring("it failed on rank 0"));
  CHECK(dir.files() == Names{"file"});
}

TEST_CASE("a folder's list is refused if it is damaged or newer, and can still be replaced") {
  const auto [list, code] = GENERATE(Catch::Generators::table<const char*, Code>(
      {{"", Code::damaged},
       {R"({"version": 1, "files": []})", Code::damaged},
       {R"({"version": 1, "files": {"weights": {"bytes": "9"}}})", Code::damaged},
       {R"({"version": 1, "files": {"weights": {"bytes": 9, "crc32": [1]}}})", Code::damaged},
       {R"({"version": 1, "files": {"../outside": {"bytes": 0}}})", Code::damaged},
       {R"({"version": 2})", Code::wrong_version}}));
  const TempDir dir;
  write_file(dir / "outside", "");
  save_version(dir / "state", 1);
  write_file(dir / "state/optstate.json", list);
  CHECK(error_of([&] { detail::require_intact_folder(dir / "state"); }).code() == code);
  save_version(dir / "state", 1);
  CHECK(version_in(dir / "state") == 1);
  CHECK(dir.files() == Names{"outside", "state"});
}

}  // namespace
}  // namespace optstate::test
