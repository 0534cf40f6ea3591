#include "io/atomic_file.hpp"

#include <fcntl.h>

#include "io/os.hpp"
#include "state/failure.hpp"

namespace optstate::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kTemporaryMark = ".optstate-tmp-";
constexpr std::size_t kLongestStem = 200;  // A name has 255 bytes at most.

// Also follows a link whose target does not exist yet.
fs::path final_target(const fs::path& path) {
  constexpr int kMostLinks = 40;
  std::error_code error;
  fs::path target = fs::absolute(path, error);
  for (int i = 0; fs::is_symlink(target, error); ++i) {
    if (i == kMostLinks) fail(Code::io, "its symbolic links form a loop");
    target = target.parent_path() / fs::read_symlink(target, error);
  }
  return target;
}

// Succeeds where the file system has no way to sync a directory.
void sync_directory(const fs::path& directory) {
  const Descriptor descriptor(directory, O_RDONLY | O_DIRECTORY);
  if (!descriptor.is_open() && errno == EACCES) return;  // Writable but not readable.
  if (!descriptor.is_open() || (retrying([&] { return os().fsync(descriptor.get()); }) != 0 &&
                                errno != EINVAL && errno != ENOTSUP && errno != ENOSYS)) {
    fail_with_errno(
        "the new file is in place, but may not outlast a power loss: fsync of its directory");
  }
}

}  // namespace

void replace_file(const fs::path& path, const std::function<void(File&)>& fill) {
  if (!path.has_filename()) fail(Code::io, "the path names no file");
  const fs::path target = final_target(path);
  std::error_code ignored;
  const fs::file_status old = fs::status(target, ignored);
  if (fs::exists(old) && !fs::is_regular_file(old)) {
    fail(Code::io, fs::is_directory(old) ? "it is a directory" : "it is not a regular file");
  }
  const fs::path temporary =
      target.parent_path() / c10::str(".", target.filename().string().substr(0, kLongestStem),
                                      kTemporaryMark, random_suffix());
  try {
    const auto file = File::create(temporary, fs::exists(old) ? 0600 : 0666);
    if (fs::exists(old)) {
      const auto mode = static_cast<mode_t>(old.permissions());
      // Some file systems have no permissions to keep.
      if (retrying([&] { return os().fchmod(file->fd(), mode); }) != 0 && errno != EPERM &&
          errno != ENOTSUP && errno != ENOSYS) {
        fail_with_errno("fchmod");
      }
    }
    fill(*file);
    file->sync_and_close();
    if (retrying([&] { return os().rename(temporary.c_str(), target.c_str()); }) != 0) {
      fail_with_errno("rename");
    }
  } catch (...) {
    retrying([&] { return os().unlink(temporary.c_str()); });
    throw;
  }
  sync_directory(target.parent_path());
}

}  // namespace optstate::detail
