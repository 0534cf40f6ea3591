#include "io/directory_lock.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>

#include "io/directory.hpp"
#include "io/os.hpp"
#include "state/failure.hpp"

namespace optstate::detail {
namespace {

// POSIX locks do not keep a process out of its own way, so it remembers the ones that it holds.
struct HeldLocks {
  std::mutex mutex;
  std::set<std::string> claims;
};

HeldLocks& held_locks() {
  static HeldLocks* instance = [] {
    ::pthread_atfork(nullptr, nullptr, [] { instance = new HeldLocks; });
    return new HeldLocks;
  }();
  return *instance;
}

[[noreturn]] void refuse_second_writer(const char* who) {
  fail(Code::busy, who, " is writing checkpoints there; a directory takes one writer at a time");
}

}  // namespace

DirectoryLock::DirectoryLock(const std::filesystem::path& directory)
    : path_(std::filesystem::absolute(directory) / ".optstate-lock") {
  const std::optional<struct stat> status = status_of(directory);
  if (!status) fail(Code::io, "the directory does not exist");
  claim_ = c10::str(::getpid(), ":", status->st_dev, ":", status->st_ino);
  const std::scoped_lock lock(held_locks().mutex);
  if (held_locks().claims.contains(claim_)) refuse_second_writer("another part of this process");
  acquire();
  held_locks().claims.insert(claim_);
}

void DirectoryLock::acquire() {
  // The owner removes the file as it leaves, so the one that was locked may no longer be there.
  for (struct stat named{}; !file_.is_open();) {
    Descriptor file(path_, O_RDWR | O_CREAT, 0666);
    if (!file.is_open()) fail_with_errno("creating its lock file");
    struct flock whole{};
    whole.l_type = F_WRLCK;
    if (retrying([&] { return ::fcntl(file.get(), F_SETLK, &whole); }) != 0 &&
        (errno == EACCES || errno == EAGAIN)) {
      refuse_second_writer("another process");
    }
    struct stat locked{};
    const bool comparable = ::fstat(file.get(), &locked) == 0;
    if (::stat(path_.c_str(), &named) == 0 ? !comparable || named.st_ino == locked.st_ino
                                           : errno != ENOENT)
      file_ = std::move(file);
  }
}

DirectoryLock::~DirectoryLock() {
  const std::scoped_lock lock(held_locks().mutex);
  if (held_locks().claims.erase(claim_) > 0) retrying([&] { return os().unlink(path_.c_str()); });
  file_ = {};
}

}  // namespace optstate::detail
