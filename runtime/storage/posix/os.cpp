#include "storage/posix/os.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <system_error>
#include <utility>

#include "state/failure.hpp"

namespace optstate::detail {
namespace {

Os*& current_os() {
  // Never destroyed, since a background save may still be finishing while the program exits.
  static Os* current = new Os;
  return current;
}

}  // namespace

int Os::open(const char* path, int flags, mode_t mode) { return ::open(path, flags, mode); }
int Os::close(int fd) { return ::close(fd); }
int Os::fstat(int fd, struct stat* status) { return ::fstat(fd, status); }
int Os::stat(const char* path, struct stat* status, int flags) {
  return ::fstatat(AT_FDCWD, path, status, flags);
}
DIR* Os::opendir(const char* path) { return ::opendir(path); }
const dirent* Os::readdir(DIR* stream) { return ::readdir(stream); }
ssize_t Os::pread(int fd, void* data, std::size_t size, off_t offset) {
  return ::pread(fd, data, size, offset);
}
ssize_t Os::pwrite(int fd, const void* data, std::size_t size, off_t offset) {
  return ::pwrite(fd, data, size, offset);
}
int Os::fallocate(int fd, off_t size) { return ::fallocate(fd, 0, 0, size); }
int Os::fchmod(int fd, mode_t mode) { return ::fchmod(fd, mode); }
int Os::fchgrp(int fd, gid_t group) { return ::fchown(fd, static_cast<uid_t>(-1), group); }
int Os::fsync(int fd) { return ::fsync(fd); }
int Os::lock(int fd) {
  struct flock whole{};
  whole.l_type = F_WRLCK;
  return ::fcntl(fd, F_OFD_SETLK, &whole);
}
ssize_t Os::readlink(const char* path, char* target, std::size_t size) {
  return ::readlink(path, target, size);
}
int Os::rename(const char* from, const char* to) { return std::rename(from, to); }
int Os::unlink(const char* path) { return ::unlink(path); }
int Os::mkdir(const char* path) { return ::mkdir(path, 0777); }
int Os::rmdir(const char* path) { return ::rmdir(path); }
void* Os::mmap(int fd, std::size_t size) {
  const int flags = MAP_PRIVATE | MAP_NORESERVE | (fd < 0 ? MAP_ANONYMOUS : 0);
  return ::mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, fd, 0);
}

Os& os() { return *current_os(); }

ScopedOs::ScopedOs(Os& replacement) : previous_(std::exchange(current_os(), &replacement)) {}
ScopedOs::~ScopedOs() { current_os() = previous_; }

void fail_with_errno(const std::string& action) {
  const std::string cause = std::generic_category().message(errno);
  fail(Code::io, action, " failed: ", cause);
}

}  // namespace optstate::detail
