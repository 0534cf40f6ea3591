// The one seam over the operating system's file calls. Tests wrap it to inject faults.
#pragma once

#include <dirent.h>
#include <sys/stat.h>
#include <sys/types.h>

#include <cerrno>
#include <cstddef>
#include <string>

namespace optstate::detail {

/// Each behaves as the system call of its name, errno included. Any thread may call them.
class Os {
 public:
  virtual ~Os() = default;

  virtual int open(const char* path, int flags, mode_t mode);
  virtual int close(int fd);
  virtual int fstat(int fd, struct stat* status);
  /// fstatat() on a path: `flags` may have AT_SYMLINK_NOFOLLOW.
  virtual int stat(const char* path, struct stat* status, int flags);
  virtual DIR* opendir(const char* path);
  virtual const dirent* readdir(DIR* stream);
  virtual ssize_t pread(int fd, void* data, std::size_t size, off_t offset);
  virtual ssize_t pwrite(int fd, const void* data, std::size_t size, off_t offset);
  virtual int fallocate(int fd, off_t size);
  virtual int fchmod(int fd, mode_t mode);
  /// fchown() of the group alone.
  virtual int fchgrp(int fd, gid_t group);
  virtual int fsync(int fd);
  /// fcntl(F_OFD_SETLK) of a write lock on the whole file.
  virtual int lock(int fd);
  virtual ssize_t readlink(const char* path, char* target, std::size_t size);
  virtual int rename(const char* from, const char* to);
  virtual int unlink(const char* path);
  virtual int mkdir(const char* path);
  virtual int rmdir(const char* path);
  /// Private, readable and writable. Anonymous if `fd` is negative.
  virtual void* mmap(int fd, std::size_t size);
};

Os& os();

/// Puts `replacement` in place until destroyed. No save or load may be running at either moment.
class ScopedOs {
 public:
  explicit ScopedOs(Os& replacement);
  ScopedOs(const ScopedOs&) = delete;
  ScopedOs& operator=(const ScopedOs&) = delete;
  ~ScopedOs();

 private:
  Os* previous_;
};

/// Calls again while the result is -1 with EINTR, up to a bound that no real signal reaches.
template <class Call>
auto retrying(Call call) {
  constexpr int kMostAttempts = 1000;
  auto result = call();
  for (int i = 1; i < kMostAttempts && result == -1 && errno == EINTR; ++i) result = call();
  return result;
}

/// Throws Error: "`action` failed: " and errno's text.
[[noreturn]] void fail_with_errno(const std::string& action);

}  // namespace optstate::detail
