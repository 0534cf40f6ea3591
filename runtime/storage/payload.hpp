#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "storage/checksum.hpp"
#include "storage/posix/file.hpp"

namespace optstate::detail {

class PackedFile;

/// The most that one read or write moves: small enough to be checksummed while still in cache.
inline constexpr std::uint64_t kChunkBytes = std::uint64_t{1} << 20U;

/// A run of a file that one checksum covers.
struct Block {
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  std::uint64_t checksum = 0;

  std::uint64_t end() const { return offset + size; }
};

/// The part of an open file that holds tensors, in any format. Blocks are in order and do not
/// overlap, and cover every tensor. Each starts on an element's boundary. An XXH3 block has at
/// most kChunkBytes.
struct Payload {
  std::shared_ptr<Input> file;
  Checksum checksum = Checksum::none;
  std::vector<Block> blocks{};
  /// If set, it must be called for a block before that is read: it inflates it, once.
  std::function<void(const Block&)> unpack{};
  /// Where it is known: the zip in `file` that holds the only block, as an item of DCP.
  Block dcp_item{};
  /// `file` itself, if its blocks are compressed one by one.
  const PackedFile* packed = nullptr;
};

}  // namespace optstate::detail
