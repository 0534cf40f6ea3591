#include "storage/posix/file.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/uio.h>

#include <algorithm>
#include <random>

#include "state/failure.hpp"
#include "storage/posix/os.hpp"

namespace optstate::detail {
namespace {

bool is_same_file(const struct stat& a, const struct stat& b) {
  return a.st_ino == b.st_ino && a.st_dev == b.st_dev;
}

}  // namespace

Descriptor::Descriptor(const std::filesystem::path& path, int flags, mode_t mode)
    : fd_(retrying([&] { return os().open(path.c_str(), flags | O_CLOEXEC, mode); })) {}

Descriptor::~Descriptor() {
  if (is_open()) os().close(fd_);
}

struct stat Descriptor::status() const {
  struct stat result{};
  if (retrying([&] { return os().fstat(fd_, &result); }) != 0) fail_with_errno("fstat");
  return result;
}

void Descriptor::close() {
  // Linux releases the descriptor even when interrupted, so this call is never repeated.
  if (is_open() && os().close(std::exchange(fd_, -1)) != 0 && errno != EINTR) {
    fail_with_errno("close");
  }
}

OpenFiles::OpenFiles() {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  most_ = std::clamp<rlim_t>(limit.rlim_cur / 8, 2, 4096);  // Each takes two descriptors.
}

void OpenFiles::keep(std::shared_ptr<Descriptors> descriptors) {
  const std::scoped_lock lock(mutex_);
  if (latest_.size() == most_) latest_.pop_front();
  latest_.push_back(std::move(descriptors));
}

std::shared_ptr<File> File::open(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a FIFO would wait for a writer.
  Descriptor descriptor(path, O_RDONLY | O_NONBLOCK);
  if (!descriptor.is_open()) fail_with_errno("open");
  return std::make_shared<File>(path, std::move(descriptor), O_RDONLY);
}

std::shared_ptr<File> File::open_if_there(const std::filesystem::path& path,
                                          std::shared_ptr<OpenFiles> pool) {
  Descriptor descriptor(path, O_RDONLY | O_NONBLOCK);
  if (!descriptor.is_open() && errno == ENOENT) return nullptr;
  if (!descriptor.is_open()) fail_with_errno("open");
  return std::make_shared<File>(path, std::move(descriptor), O_RDONLY, std::move(pool));
}

std::shared_ptr<File> File::create(const std::filesystem::path& path, mode_t mode) {
  Descriptor descriptor(path, O_RDWR | O_CREAT | O_EXCL, mode);
  if (!descriptor.is_open()) {
    const int cause = errno;
    const std::string action = "creating a file in " + path.parent_path().string();
    errno = cause;
    fail_with_errno(action);
  }
  return std::make_shared<File>(path, std::move(descriptor), O_RDWR);
}

std::shared_ptr<File> File::scratch(std::filesystem::path folder) {
  std::error_code ignored;
  if (folder.empty()) folder = std::filesystem::temp_directory_path(ignored);
  const auto path = folder / ("optstate-" + random_suffix());
  auto file = create(path, S_IRUSR | S_IWUSR);
  os().unlink(path.c_str());
  return file;
}

File::File(const std::filesystem::path& path, Descriptor descriptor, int access,
           std::shared_ptr<OpenFiles> pool)
    : path_(std::filesystem::absolute(path)), opened_(descriptor.status()), pool_(std::move(pool)) {
  if (!S_ISREG(opened_.st_mode)) {
    fail(Code::io, S_ISDIR(opened_.st_mode) ? "it is a directory" : "it is not a regular file");
  }
  size_ = static_cast<std::uint64_t>(opened_.st_size);
  own_ = with_direct(std::move(descriptor), access);
  direct_works_ = own_->direct.is_open();
  if (pool_ == nullptr) return;
  pooled_ = own_;
  pool_->keep(std::move(own_));
}

std::shared_ptr<Descriptors> File::with_direct(Descriptor buffered, int access) const {
  Descriptor direct(path_, access | O_DIRECT);
  // A save may have replaced the path between the two opens.
  if (direct.is_open() && !is_same_file(direct.status(), opened_)) direct = {};
  return std::make_shared<Descriptors>(Descriptors{std::move(buffered), std::move(direct)});
}

std::shared_ptr<Descriptors> File::descriptors() const {
  if (own_) return own_;
  const std::scoped_lock lock(mutex_);
  if (std::shared_ptr<Descriptors> open = pooled_.lock()) return open;
  Descriptor again(path_, O_RDONLY | O_NONBLOCK);
  if (!again.is_open() && errno != ENOENT) fail_with_errno("open");
  // A new file may get a removed one's number.
  if (!again.is_open() || !is_same_file(again.status(), opened_) ||
      again.status().st_mtim.tv_nsec != opened_.st_mtim.tv_nsec)
    fail(Code::busy, part_name, " was replaced or removed while it was being read; load it again");
  std::shared_ptr<Descriptors> open = with_direct(std::move(again), O_RDONLY);
  pooled_ = open;
  pool_->keep(open);
  return open;
}

// mincore() would need a mapping, and says yes to all of a file that this user cannot write.
bool File::is_cached(std::uint64_t offset) const {
  char byte = 0;
  const iovec target{&byte, 1};
  const std::shared_ptr<Descriptors> open = descriptors();
  return ::preadv2(open->buffered.get(), &target, 1, static_cast<off_t>(offset), RWF_NOWAIT) >= 0 ||
         errno != EAGAIN;
}

template <class Byte, class Call>
void File::transfer(std::uint64_t offset, std::span<Byte> bytes, Cache cache, Call call) const {
  constexpr bool kWriting = std::is_const_v<Byte>;
  const std::shared_ptr<Descriptors> open = descriptors();
  while (!bytes.empty()) {
    const auto address = reinterpret_cast<std::uintptr_t>(bytes.data());
    const bool direct = cache == Cache::bypass && direct_works_ && open->direct.is_open() &&
                        (offset | bytes.size() | address) % kBlockBytes == 0;
    const int fd = direct ? open->direct.get() : open->buffered.get();
    const ssize_t count =
        retrying([&] { return call(fd, bytes.data(), bytes.size(), static_cast<off_t>(offset)); });
    if (count < 0 && direct && (errno == EINVAL || errno == EFAULT)) {
      direct_works_ = false;
      continue;
    }
    if (count < 0) fail_with_errno(kWriting ? "write" : "read");
    if (count == 0 && kWriting) fail(Code::io, "write failed: the file system took no bytes");
    if (count == 0) fail(Code::damaged, "the file is truncated: it ends before byte ", offset + 1);
    offset += static_cast<std::uint64_t>(count);
    bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
}

void File::read_with(Cache cache, std::uint64_t offset, std::span<std::byte> out) const {
  transfer(offset, out, cache, [](auto... arguments) { return os().pread(arguments...); });
}

void File::write(std::uint64_t offset, std::span<const std::byte> bytes, Cache cache) {
  transfer(offset, bytes, cache, [](auto... arguments) { return os().pwrite(arguments...); });
  const std::uint64_t end = offset + bytes.size();
  for (std::uint64_t known = size_; known < end && !size_.compare_exchange_weak(known, end);) {
  }
}

void File::reserve(std::uint64_t size) {
  const int result =
      retrying([&] { return os().fallocate(own_->buffered.get(), static_cast<off_t>(size)); });
  if (result != 0 && (errno == ENOSPC || errno == EDQUOT || errno == EFBIG || errno == EIO)) {
    fail_with_errno("reserving space");
  }
}

void File::sync_and_close() {
  if (retrying([&] { return os().fsync(own_->buffered.get()); }) != 0) fail_with_errno("fsync");
  close();
}

void File::close() {
  own_->direct.close();
  own_->buffered.close();
}

std::string random_suffix() {
  std::random_device random;
  std::string digits;
  while (digits.size() < 16) {
    for (std::uint32_t bits = random(), i = 0; i < 8; ++i, bits >>= 4U) {
      digits += std::string_view("0123456789abcdef")[bits & 0xFU];
    }
  }
  return digits;
}

bool is_random_suffix(std::string_view text) {
  return text.size() == 16 && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace optstate::detail
