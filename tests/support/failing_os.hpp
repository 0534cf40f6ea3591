#pragma once

#include <sys/mman.h>

#include <atomic>
#include <csignal>

#include "storage/posix/os.hpp"

namespace optstate::test {

/// In place of an errno.
inline constexpr int kShortTransfer = 0;
inline constexpr int kKillProcess = -1;

/// Whether unlink and rmdir can fail. If they do, no program could leave a directory tidy.
enum class Removals : bool { work, fail };

/// Fails the call numbered `first`, and with `lasting` all after it.
class FailingOs : public detail::Os {
 public:
  FailingOs(int first, int code, bool lasting, Removals removals = Removals::work)
      : first_(first), code_(code), lasting_(lasting), removals_(removals) {}

  bool struck() const { return calls_ > first_; }
  bool failed_a_removal() const { return failed_a_removal_; }

  int open(const char* path, int flags, mode_t mode) override {
    return fails() ? -1 : Os::open(path, flags, mode);
  }
  int fstat(int fd, struct stat* status) override { return fails() ? -1 : Os::fstat(fd, status); }
  int fallocate(int fd, off_t size) override { return fails() ? -1 : Os::fallocate(fd, size); }
  int fchmod(int fd, mode_t mode) override { return fails() ? -1 : Os::fchmod(fd, mode); }
  int fchgrp(int fd, gid_t group) override { return fails() ? -1 : Os::fchgrp(fd, group); }
  int fsync(int fd) override { return fails() ? -1 : Os::fsync(fd); }
  int rename(const char* from, const char* to) override {
    return fails() ? -1 : Os::rename(from, to);
  }
  int stat(const char* path, struct stat* status, int flags) override {
    return fails() ? -1 : Os::stat(path, status, flags);
  }
  DIR* opendir(const char* path) override {
    return code_ != EINTR && fails() ? nullptr : Os::opendir(path);
  }
  const dirent* readdir(DIR* stream) override {
    return code_ != EINTR && fails() ? nullptr : Os::readdir(stream);
  }
  int mkdir(const char* path) override { return fails() ? -1 : Os::mkdir(path); }
  int unlink(const char* path) override { return removal_fails() ? -1 : Os::unlink(path); }
  int rmdir(const char* path) override { return removal_fails() ? -1 : Os::rmdir(path); }
  int lock(int fd) override { return fails() ? -1 : Os::lock(fd); }
  ssize_t readlink(const char* path, char* target, std::size_t size) override {
    return fails() ? -1 : Os::readlink(path, target, size);
  }
  void* mmap(int fd, std::size_t size) override {
    return code_ != EINTR && fails() ? MAP_FAILED : Os::mmap(fd, size);
  }
  int close(int fd) override {
    Os::close(fd);
    return fails() ? -1 : 0;
  }
  ssize_t pread(int fd, void* data, std::size_t size, off_t offset) override {
    return fails() ? -1 : Os::pread(fd, data, shortened(size), offset);
  }
  ssize_t pwrite(int fd, const void* data, std::size_t size, off_t offset) override {
    return fails() ? -1 : Os::pwrite(fd, data, shortened(size), offset);
  }

 private:
  bool fails() {
    const int call = calls_++;
    if (code_ == kShortTransfer || call < first_ || (call > first_ && !lasting_)) return false;
    if (code_ == kKillProcess) std::raise(SIGKILL);
    errno = code_;
    return true;
  }
  bool removal_fails() {
    if (removals_ == Removals::work || !fails()) return false;
    failed_a_removal_ = true;
    return true;
  }
  std::size_t shortened(std::size_t size) const {
    return code_ == kShortTransfer && struck() ? (size + 1) / 2 : size;
  }

  int first_;
  int code_;
  bool lasting_;
  Removals removals_;
  std::atomic<int> calls_ = 0;
  std::atomic<bool> failed_a_removal_ = false;
};

}  // namespace optstate::test
