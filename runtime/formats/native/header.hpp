// The fixed start of an .optstate file. docs/internals/format.md describes it byte by byte.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "storage/posix/file.hpp"

namespace optstate::detail {

static_assert(std::endian::native == std::endian::little, "optstate: files are little-endian");

inline constexpr std::string_view kMagic = "OPTSTATE";
inline constexpr std::uint32_t kFormatVersion = 2;
/// Only for compressed checkpoints, so that all others still open in older releases.
inline constexpr std::uint32_t kPackedFormatVersion = 3;
inline constexpr std::uint32_t kOldestFormatVersion = 1;

struct Header {
  std::array<char, 8> magic{};
  /// XXH3 of every byte from the next field up to the payload.
  std::uint64_t checksum = 0;
  std::uint32_t format_version = 0;
  std::uint32_t has_score = 0;
  std::uint64_t manifest_size = 0;
  std::uint64_t chunk_count = 0;
  std::uint64_t payload_size = 0;
  double score = 0;
  std::uint32_t non_finite = 0;
  std::uint32_t reserved = 0;

  struct Chunk {
    std::uint32_t size = 0;
    std::uint32_t packed_size = 0;  // Zero if it is stored as it is.
    std::uint64_t checksum = 0;

    std::uint64_t stored_size() const { return packed_size != 0 ? packed_size : size; }
  };

  static constexpr std::size_t kChecksummedFrom = 16;
  std::uint64_t chunk_table_offset() const { return round_up(sizeof(Header) + manifest_size, 8); }
  std::uint64_t payload_offset() const {
    return round_up(chunk_table_offset() + (chunk_count * sizeof(Chunk)), kBlockBytes);
  }
};
static_assert(sizeof(Header) == 64);

}  // namespace optstate::detail
