// A Source with what the formats need beyond the public interface.
#pragma once

#include <string>

#include "optstate/storage.hpp"

namespace optstate::detail {

class File;

enum class Cache : std::uint8_t {
  use,
  bypass,  // For bulk bytes. On a disk: O_DIRECT, if the request and the file system allow it.
};

/// Reads are whole or throw Error; any thread may make them.
class Input : public Source {
 public:
  void read(std::uint64_t offset, std::span<std::byte> out) const final {
    read_with(Cache::use, offset, out);
  }
  virtual void read_with(Cache cache, std::uint64_t offset, std::span<std::byte> out) const = 0;
  std::string read_text(std::uint64_t offset, std::size_t count) const;

  /// Null unless it is on the local disk, where it can be mapped and small reads are cheap.
  virtual const File* local() const { return nullptr; }
  /// The local file in which these bytes may be mapped, or null.
  virtual const File* to_map(std::uint64_t /*offset*/, std::uint64_t /*count*/) const {
    return local();
  }

  /// For messages about one of a checkpoint's several files; else empty.
  std::string part_name;
  /// Whether its bytes come from decompressing others, so that no tensor may map them.
  bool is_compressed = false;

 protected:
  void require_inside(std::uint64_t offset, std::size_t count) const;
};

/// The most that one request to a store asks for, and the gap that it spans to save another.
inline constexpr std::uint64_t kRequestBytes = std::uint64_t{8} << 20U;
inline constexpr std::uint64_t kRequestGapBytes = std::uint64_t{64} << 10U;

/// Reads ahead of small reads that follow each other, as those of a zip's headers do.
std::shared_ptr<Input> remote_input(std::shared_ptr<Source> source);

}  // namespace optstate::detail
