// Writing over a file that is no longer needed. On a tmpfs, new pages cost ten times the copy.
#pragma once

#include <filesystem>
#include <map>
#include <mutex>

#include "storage/output.hpp"

namespace optstate::detail {

struct SharedPages;

/// Keeps files in memory mapped from one use to the next. Thread-safe.
class ReusedFiles {
 public:
  /// Takes the file `spare`, if there is one, and publishes it as `target`. It may end early.
  std::unique_ptr<Output> output(const std::filesystem::path& spare,
                                 const std::filesystem::path& target, std::uint64_t size);
  /// Frees the memory of files that have lost their name.
  void drop_removed();

 private:
  std::shared_ptr<SharedPages> pages_of(const std::filesystem::path& path, std::uint64_t size);

  std::mutex mutex_;
  std::map<std::uint64_t, std::shared_ptr<SharedPages>> by_inode_;
};

}  // namespace optstate::detail
