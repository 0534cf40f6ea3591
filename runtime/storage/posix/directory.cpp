#include "storage/posix/directory.hpp"

#include <fcntl.h>

#include <algorithm>

#include "state/failure.hpp"
#include "storage/posix/os.hpp"

namespace optstate::detail {

namespace fs = std::filesystem;

void require_local_path(const fs::path& path) {
  const std::string first = path.empty() ? "" : path.begin()->string();
  const std::size_t scheme = first.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789+.-");
  if (scheme > 0 && scheme + 1 == first.size() && first.back() == ':') {
    if (path.string().starts_with(first + "//"))
      fail(Code::unsupported,
           "it is a URL, which needs the Python module with fsspec, or a Storage in C++");
    if (!status_of(first))
      fail(Code::unsupported,
           "it is a URL that lacks a slash after the colon; pathlib.Path drops one, so pass a str");
  }
  if (first == "~" && !status_of(first))
    fail(Code::usage, "it starts with ~, which only a shell expands; give the home folder's path");
}

std::optional<struct stat> status_of(const fs::path& path, Links links) {
  struct stat status{};
  const int flags = links == Links::keep ? AT_SYMLINK_NOFOLLOW : 0;
  if (retrying([&] { return os().stat(path.c_str(), &status, flags); }) == 0) return status;
  if (errno != ENOENT && errno != ENOTDIR) fail_with_errno("stat");
  return std::nullopt;
}

bool is_existing_directory(const fs::path& path, Links links) {
  const std::optional<struct stat> status = status_of(path, links);
  return status && S_ISDIR(status->st_mode);
}

std::vector<std::string> list_directory(const fs::path& directory, std::uint64_t most) {
  const std::unique_ptr<DIR, int (*)(DIR*)> stream(os().opendir(directory.c_str()), ::closedir);
  if (stream == nullptr) fail_with_errno("listing the directory");
  std::vector<std::string> names;
  errno = 0;
  for (; names.size() < most; errno = 0) {
    const dirent* const entry = os().readdir(stream.get());
    if (entry == nullptr) break;
    const std::string name = entry->d_name;
    if (name != "." && name != "..") names.push_back(name);
  }
  if (errno != 0) fail_with_errno("listing the directory");
  std::ranges::sort(names);
  return names;
}

void make_directory(const fs::path& directory) {
  const fs::path path = fs::absolute(directory / "").parent_path();
  if (!is_existing_directory(path)) {
    if (!is_existing_directory(path.parent_path())) make_directory(path.parent_path());
    if (retrying([&] { return os().mkdir(path.c_str()); }) != 0) {
      if (errno != EEXIST) fail_with_errno("creating the directory");
      if (!is_existing_directory(path)) fail(Code::io, path.string(), " is not a directory");
    }
  }
  // Also where it exists: whoever made it may not have got this far.
  sync_directory(path.parent_path());
}

void sync_directory(const fs::path& directory, const std::string& context) {
  const Descriptor descriptor(directory, O_RDONLY | O_DIRECTORY);
  if (!descriptor.is_open() && errno == EACCES) return;  // Writable but not readable.
  // Not EROFS: a file system that met errors and went read-only says that, and has lost the name.
  if (!descriptor.is_open() || (retrying([&] { return os().fsync(descriptor.get()); }) != 0 &&
                                errno != EINVAL && errno != ENOTSUP && errno != ENOSYS)) {
    fail_with_errno(context + "fsync of its directory");
  }
}

bool rename_path(const fs::path& from, const fs::path& to) {
  const bool has_failed = retrying([&] { return os().rename(from.c_str(), to.c_str()); }) != 0;
  const int cause = has_failed ? errno : 0;
  struct stat left{};
  const bool is_left =
      retrying([&] { return os().stat(from.c_str(), &left, AT_SYMLINK_NOFOLLOW); }) == 0;
  if (!has_failed && !is_left) return true;
  // SMB also says ENOENT when it cannot replace the target.
  if (cause == ENOENT && !is_left && errno == ENOENT) return false;
  // HDFS reports success for a rename that it declines. gcsfuse says EMFILE for any folder.
  if (!has_failed || cause == ENOSYS || cause == ENOTSUP ||
      (is_left && S_ISDIR(left.st_mode) && (cause == EMFILE || cause == EXDEV))) {
    fail(Code::unsupported, "this file system cannot rename to ", to.filename().string(),
         " in one step; if it is a mounted store, save to the store's URL");
  }
  errno = cause;
  fail_with_errno("renaming to " + to.filename().string());
}

void remove_file(const fs::path& path) {
  if (retrying([&] { return os().unlink(path.c_str()); }) != 0 && errno != ENOENT)
    fail_with_errno("removing " + path.filename().string());
}

}  // namespace optstate::detail
