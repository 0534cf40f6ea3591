#pragma once

#include <sys/stat.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>

#include "storage/input.hpp"

namespace optstate::detail {

/// What O_DIRECT asks of offsets, sizes and addresses.
inline constexpr std::uint64_t kBlockBytes = 4096;

constexpr std::uint64_t round_up(std::uint64_t n, std::uint64_t multiple) {
  return (n + multiple - 1) / multiple * multiple;
}

class Descriptor {
 public:
  Descriptor() = default;
  /// Not open, with errno set, if the call failed.
  Descriptor(const std::filesystem::path& path, int flags, mode_t mode = 0);
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  bool is_open() const { return fd_ >= 0; }
  int get() const { return fd_; }
  struct stat status() const;
  /// Reports what the destructor would ignore: some file systems fail a write only here.
  void close();

 private:
  int fd_ = -1;
};

struct Descriptors {
  Descriptor buffered;
  Descriptor direct{};
};

/// Keeps only the latest of a checkpoint's many files open, and so stays far below the process's
/// limit on descriptors. Thread-safe.
class OpenFiles {
 public:
  OpenFiles();
  void keep(std::shared_ptr<Descriptors> descriptors);

 private:
  std::size_t most_;
  std::mutex mutex_;
  std::deque<std::shared_ptr<Descriptors>> latest_;
};

/// An open regular file. Reads and writes are whole or throw Error; any thread may make them.
class File final : public Input {
 public:
  static std::shared_ptr<File> open(const std::filesystem::path& path);
  /// Null if there is no such file.
  static std::shared_ptr<File> open_if_there(const std::filesystem::path& path,
                                             std::shared_ptr<OpenFiles> pool = nullptr);
  /// For reading and writing. The file must not exist.
  static std::shared_ptr<File> create(const std::filesystem::path& path, mode_t mode);
  /// Has no name, and is gone once closed. By default, it is in the temporary folder.
  static std::shared_ptr<File> scratch(std::filesystem::path folder = {});

  /// With a `pool`, the file may be closed between reads. If it has been replaced or removed by
  /// the next one, that throws Code::busy.
  File(const std::filesystem::path& path, Descriptor descriptor, int access,
       std::shared_ptr<OpenFiles> pool = nullptr);

  /// When it was opened, or as far as it has been written.
  std::uint64_t size() const override { return size_; }
  const File* local() const override { return this; }
  /// They stay open while the result is held.
  std::shared_ptr<Descriptors> descriptors() const;
  /// Whether the byte can be read without waiting for storage. True where that cannot be told.
  bool is_cached(std::uint64_t offset) const;

  void read_with(Cache cache, std::uint64_t offset, std::span<std::byte> out) const override;
  void write(std::uint64_t offset, std::span<const std::byte> bytes, Cache cache = Cache::use);

  /// Claims the space at once, so a full disk fails early and parallel writes need not extend it.
  void reserve(std::uint64_t size);
  void sync_and_close();
  void close();

 private:
  template <class Byte, class Call>
  void transfer(std::uint64_t offset, std::span<Byte> bytes, Cache cache, Call call) const;

  std::shared_ptr<Descriptors> with_direct(Descriptor buffered, int access) const;

  std::filesystem::path path_;
  struct stat opened_{};
  std::shared_ptr<Descriptors> own_;  // Null with a pool.
  std::shared_ptr<OpenFiles> pool_;
  mutable std::mutex mutex_;
  mutable std::weak_ptr<Descriptors> pooled_;
  mutable std::atomic<bool> direct_works_ = false;
  std::atomic<std::uint64_t> size_ = 0;
};

/// Sixteen random hexadecimal digits, for temporary names.
std::string random_suffix();
bool is_random_suffix(std::string_view text);

}  // namespace optstate::detail
