#pragma once

#include <deque>
#include <mutex>
#include <optional>

#include "storage/posix/mapping.hpp"

namespace optstate::detail {

/// Holds downloaded bytes until all of a load has been verified. It asks for room anew each time,
/// so that the ranks of one machine see what the others have taken. Thread-safe.
class Stash {
 public:
  /// Lasts as long as this object. Null if memory has no room.
  std::byte* memory_for(std::size_t size);

  /// Returns their offset in file(), or nothing if no disk has room.
  std::optional<std::uint64_t> write(std::span<const std::byte> bytes);
  const File* file() const { return file_.get(); }

 private:
  std::mutex mutex_;
  std::deque<Mapping> slabs_;
  std::span<std::byte> free_;
  std::optional<std::filesystem::path> folder_;
  std::shared_ptr<File> file_;
  std::uint64_t end_ = 0;
};

}  // namespace optstate::detail
