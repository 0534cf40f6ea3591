#include "storage/chunk_codec.hpp"

#define ZSTD_STATIC_LINKING_ONLY  // For one parameter, which has had its number since 1.4.
#include <zstd.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "storage/payload.hpp"

namespace optstate::detail {
namespace {

// A group has as many rows as a float has bytes. One exchange gathers the group's top bytes in its
// last row, or puts them back. No byte leaves its float's lane, so every CPU's vectors can do it.
constexpr std::size_t kRowBytes = 16;

template <class Word>
struct RowGroup {
  static constexpr std::size_t kLast = sizeof(Word) - 1;
  using Row [[gnu::vector_size(kRowBytes)]] = Word;

  // Byte r of each word in the last row, with the top byte of that word in row r.
  static void exchange(const std::byte* from, const std::byte* last_from, std::byte* to,
                       std::byte* last_to) {
    Row last;
    std::memcpy(&last, last_from, kRowBytes);
#pragma GCC unroll 8
    for (std::size_t r = 0; r < kLast; ++r) {
      Row row;
      std::memcpy(&row, from + (r * kRowBytes), kRowBytes);
      const Row difference = ((row >> (8 * kLast)) ^ (last >> (8 * r))) & Word{0xFF};
      row ^= difference << (8 * kLast);
      last ^= difference << (8 * r);
      std::memcpy(to + (r * kRowBytes), &row, kRowBytes);
    }
    std::memcpy(last_to, &last, kRowBytes);
  }

  static void split(std::span<const std::byte> chunk, std::byte* rest, std::byte* tops) {
    for (std::size_t at = 0; at < chunk.size() / sizeof(Word); at += kRowBytes) {
      const std::byte* const group = chunk.data() + (at * sizeof(Word));
      exchange(group, group + (kLast * kRowBytes), rest + (at * kLast), tops + at);
    }
  }

  static void join(const std::byte* rest, const std::byte* tops, std::span<std::byte> chunk) {
    for (std::size_t at = 0; at < chunk.size() / sizeof(Word); at += kRowBytes) {
      std::byte* const group = chunk.data() + (at * sizeof(Word));
      exchange(rest + (at * kLast), tops + at, group, group + (kLast * kRowBytes));
    }
  }
};

template <class Use>
void with_rows_of(unsigned width, const Use& use) {
  if (width == 2) use(RowGroup<std::uint16_t>());
  if (width == 4) use(RowGroup<std::uint32_t>());
  if (width == 8) use(RowGroup<std::uint64_t>());
}

std::uint64_t checksum_of_packed(std::span<const std::byte> stored) {
  return checksum_of(Checksum::xxh3, stored.subspan(sizeof PackedHead::checksum));
}

}  // namespace

Packer::Packer()
    : context_(ZSTD_createCCtx(), ZSTD_freeCCtx),
      top_bytes_(kChunkBytes / 2),
      result_(sizeof(PackedHead) + ZSTD_compressBound(kChunkBytes)) {
  if (context_ == nullptr) throw std::bad_alloc();
  ZSTD_CCtx_setParameter(context_.get(), ZSTD_c_compressionLevel, 1);
  // With a target length, zstd would otherwise leave out Huffman coding, which is all the gain.
  ZSTD_CCtx_setParameter(context_.get(), ZSTD_c_literalCompressionMode, ZSTD_lcm_huffman);
}

void Packer::pack(std::span<const std::byte> chunk, unsigned width) {
  std::byte* const start = result_.data();
  const std::span<const std::byte> tops =
      width == 1 ? chunk : std::span(top_bytes_.data(), chunk.size() / width);
  with_rows_of(
      width, [&](auto rows) { rows.split(chunk, start + sizeof(PackedHead), top_bytes_.data()); });

  // Exponents repeat only by chance, so the search for matches takes long strides.
  ZSTD_CCtx_setParameter(context_.get(), ZSTD_c_minMatch, width == 1 ? 0 : 7);
  ZSTD_CCtx_setParameter(context_.get(), ZSTD_c_hashLog, width == 1 ? 0 : 6);
  ZSTD_CCtx_setParameter(context_.get(), ZSTD_c_targetLength, width == 1 ? 0 : 256);
  const std::size_t frame_at = sizeof(PackedHead) + chunk.size() - tops.size();
  const std::size_t frame_size = ZSTD_compress2(
      context_.get(), start + frame_at, result_.size() - frame_at, tops.data(), tops.size());
  if (ZSTD_isError(frame_size) != 0) throw std::bad_alloc();

  size_ = std::min<std::size_t>(round_up(frame_at + frame_size, kBlockBytes), chunk.size());
  if (size_ == chunk.size()) return static_cast<void>(std::ranges::copy(chunk, start));
  std::fill(start + frame_at + frame_size, start + size_, std::byte{0});
  PackedHead head{0, static_cast<std::uint32_t>(frame_size), width};
  std::memcpy(start, &head, sizeof head);
  head.checksum = checksum_of_packed(result());
  std::memcpy(start, &head, sizeof head);
}

Unpacker::Unpacker() : context_(ZSTD_createDCtx(), ZSTD_freeDCtx), top_bytes_(kChunkBytes / 2) {
  if (context_ == nullptr) throw std::bad_alloc();
}

Unpacked Unpacker::unpack(std::span<const std::byte> stored, std::span<std::byte> chunk) {
  PackedHead head{};
  std::memcpy(&head, stored.data(), sizeof head);
  if (head.checksum != checksum_of_packed(stored)) return Unpacked::wrong_checksum;
  if (!std::has_single_bit(head.width) || head.width > 8) return Unpacked::wrong_size;
  const std::span<std::byte> tops =
      head.width == 1 ? chunk : std::span(top_bytes_.data(), chunk.size() / head.width);
  const std::size_t frame_at = sizeof head + chunk.size() - tops.size();
  if (round_up(frame_at + head.frame_size, kBlockBytes) != stored.size() ||
      ZSTD_decompressDCtx(context_.get(), tops.data(), tops.size(), stored.data() + frame_at,
                          head.frame_size) != tops.size())
    return Unpacked::wrong_size;
  with_rows_of(head.width,
               [&](auto rows) { rows.join(stored.data() + sizeof head, tops.data(), chunk); });
  return Unpacked::whole;
}

}  // namespace optstate::detail
