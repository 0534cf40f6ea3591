// Records what is done to a directory, and shows what a power loss at any moment could leave.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <mutex>
#include <random>
#include <string>
#include <vector>

#include "storage/posix/os.hpp"

namespace optstate::test {

/// A write that no fsync of its file has followed is kept, lost or garbled. A change of names that
/// no fsync of its directory has followed is kept or lost. Each has its own fate. A rename is one
/// change, which a sync of the directory that it leads into makes durable.
class PowerLossOs : public detail::Os {
 public:
  enum class Syncs : std::uint8_t { honoured, files_ignored, directories_ignored };

  /// `root` must be empty.
  explicit PowerLossOs(std::filesystem::path root) : root_(std::move(root)) {}

  /// How many events there have been.
  std::size_t now();
  /// Fills the new directory `out` with the root as it could be after a loss at `moment`.
  void write_survivors(std::size_t moment, Syncs syncs, std::mt19937& random,
                       const std::filesystem::path& out) const;

  int open(const char* path, int flags, mode_t mode) override;
  ssize_t pwrite(int fd, const void* data, std::size_t size, off_t offset) override;
  int fsync(int fd) override;
  int rename(const char* from, const char* to) override;
  int unlink(const char* path) override;
  int mkdir(const char* path) override;
  int rmdir(const char* path) override;

 private:
  /// Files and directories are numbered, since a directory's rename moves all that is in it.
  static constexpr int kRoot = -1;
  static constexpr int kOutside = -2;
  /// A directory, and a name in it.
  using Place = std::pair<int, std::string>;

  struct Event {
    enum class Kind : std::uint8_t { names, write, sync } kind;
    int file = kOutside;
    Place added{kOutside, ""};
    Place removed{kOutside, ""};
    bool is_directory = false;
    std::size_t offset = 0;
    std::string bytes{};
  };

  int number_of(const std::filesystem::path& path) const;
  Place place_of(const std::filesystem::path& path) const;
  int add_name(int result, const char* path);
  int remove_name(int result, const char* path);
  bool is_synced(std::size_t event, std::size_t moment, Syncs syncs) const;

  std::filesystem::path root_;
  std::mutex mutex_;
  std::vector<Event> events_;
  std::map<Place, int> names_;
  std::map<int, int> opened_;
};

/// Version i + 1 returned at `returned_at[i]`. Checks that a loss at any moment leaves the last one
/// that returned or the next, and that this fails without either kind of sync. `version_in` gets a
/// copy of the root.
void check_old_or_new_survives(PowerLossOs& os, const std::vector<std::size_t>& returned_at,
                               const std::function<int(const std::filesystem::path&)>& version_in);

}  // namespace optstate::test
