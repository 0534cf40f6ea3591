// Lossless compression of one chunk, as docs/internals/format.md lays it out. Each object is for
// one thread at a time.
#pragma once

#include <memory>
#include <span>

#include "storage/posix/mapping.hpp"

struct ZSTD_CCtx_s;
struct ZSTD_DCtx_s;

namespace optstate::detail {

struct PackedHead {
  /// XXH3 of all that follows it in the stored chunk.
  std::uint64_t checksum;
  std::uint32_t frame_size;
  std::uint32_t width;
};

class Packer {
 public:
  Packer();

  /// `chunk` has whole blocks, up to kChunkBytes. Of each `width` bytes (1, 2, 4 or 8), the last is
  /// compressed. A chunk that would not lose a block is copied as it is.
  void pack(std::span<const std::byte> chunk, unsigned width);
  /// Whole blocks, aligned for O_DIRECT.
  std::span<const std::byte> result() const { return {result_.data(), size_}; }

 private:
  std::shared_ptr<ZSTD_CCtx_s> context_;
  Mapping top_bytes_;
  Mapping result_;
  std::size_t size_ = 0;
};

enum class Unpacked : std::uint8_t { whole, wrong_checksum, wrong_size };

class Unpacker {
 public:
  Unpacker();

  /// Both have whole blocks, up to kChunkBytes. `stored` need not be trusted. Unless the result is
  /// `whole`, `chunk` may hold anything.
  [[nodiscard]] Unpacked unpack(std::span<const std::byte> stored, std::span<std::byte> chunk);

 private:
  std::shared_ptr<ZSTD_DCtx_s> context_;
  Mapping top_bytes_;
};

}  // namespace optstate::detail
