#include "storage/posix/directory_lock.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <map>
#include <mutex>

#include "state/failure.hpp"
#include "storage/posix/directory.hpp"
#include "storage/posix/os.hpp"

namespace optstate::detail {
namespace {

// A lock belongs to its open file, so no other close() in this process drops it. A child would
// share that file, and outlive a killed trainer with it, so it closes its copies at once.
struct HeldLocks {
  std::mutex mutex;
  std::map<std::string, Descriptor> by_claim;
};

HeldLocks& held_locks() {
  static HeldLocks* const instance = [] {
    ::pthread_atfork([] { held_locks().mutex.lock(); }, [] { held_locks().mutex.unlock(); },
                     [] {
                       held_locks().by_claim.clear();
                       held_locks().mutex.unlock();
                     });
    return new HeldLocks;
  }();
  return *instance;
}

[[noreturn]] void refuse_second_writer(const char* who) {
  fail(Code::busy, who,
       " is writing checkpoints there; a directory takes one writer at a time, "
       "so the processes of one job must pass ranks");
}

// An owner removes the file as it leaves, so the one that was locked may no longer be there.
bool is_named(const Descriptor& file, const std::filesystem::path& path) {
  struct stat locked{};
  struct stat named{};
  if (retrying([&] { return os().fstat(file.get(), &locked); }) == 0) {
    if (retrying([&] { return os().stat(path.c_str(), &named, 0); }) == 0)
      return named.st_ino == locked.st_ino;
    if (errno == ENOENT) return false;
  }
  fail_with_errno("taking its lock");
}

}  // namespace

DirectoryLock::DirectoryLock(const std::filesystem::path& directory)
    : path_(std::filesystem::absolute(directory) / kLockFile) {
  const std::optional<struct stat> status = status_of(directory);
  if (!status) fail(Code::io, "the directory does not exist");
  claim_ = c10::str(::getpid(), ":", status->st_dev, ":", status->st_ino);
  const std::scoped_lock lock(held_locks().mutex);
  if (held_locks().by_claim.contains(claim_)) refuse_second_writer("another part of this process");
  held_locks().by_claim.emplace(claim_, acquire());
}

Descriptor DirectoryLock::acquire() const {
  while (true) {
    Descriptor file(path_, O_RDWR | O_CREAT, 0666);
    if (!file.is_open()) fail_with_errno("creating its lock file");
    if (retrying([&] { return os().lock(file.get()); }) != 0) {
      if (errno == EACCES || errno == EAGAIN) refuse_second_writer("another process");
      // These say that the file system has no locks.
      if (errno != ENOLCK && errno != ENOSYS && errno != ENOTSUP && errno != EINVAL)
        fail_with_errno("taking its lock");
    }
    if (is_named(file, path_)) return file;
  }
}

DirectoryLock::~DirectoryLock() {
  const std::scoped_lock lock(held_locks().mutex);
  if (!held_locks().by_claim.contains(claim_)) return;
  retrying([&] { return os().unlink(path_.c_str()); });
  held_locks().by_claim.erase(claim_);
}

}  // namespace optstate::detail
