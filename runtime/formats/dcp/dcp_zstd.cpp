#include "formats/dcp/dcp_zstd.hpp"

#include <zstd.h>

#include <algorithm>

#include "state/failure.hpp"
#include "state/interruption.hpp"

namespace optstate::detail {

Block append_decompressed(const Input& file, const Block& item, std::uint64_t tensor_bytes,
                          File& scratch) {
  // The metadata gives no size for a value that is not a tensor. It may grow as much as in a zip.
  const std::uint64_t most = tensor_bytes + (64 * kChunkBytes) + (1032 * item.size);
  const std::unique_ptr<ZSTD_DCtx, std::size_t (*)(ZSTD_DCtx*)> context(ZSTD_createDCtx(),
                                                                        ZSTD_freeDCtx);
  if (context == nullptr) throw std::bad_alloc();
  std::vector<std::byte> buffer(ZSTD_DStreamOutSize());
  Block place{round_up(scratch.size(), 64), 0};
  bool is_between_frames = false;
  for (std::uint64_t at = item.offset; at < item.end(); at += kChunkBytes) {
    poll_interruption(Activity::working);
    const std::string packed = file.read_text(at, std::min(kChunkBytes, item.end() - at));
    // zstd leaves a frame's last byte unread until it has given all of its content.
    for (ZSTD_inBuffer in{packed.data(), packed.size(), 0}; in.pos < in.size;) {
      ZSTD_outBuffer out{buffer.data(), buffer.size(), 0};
      const std::size_t status = ZSTD_decompressStream(context.get(), &out, &in);
      if (ZSTD_isError(status) != 0)
        fail(Code::damaged, "the zstd stream at byte ", item.offset,
             " is damaged: ", ZSTD_getErrorName(status));
      if (place.size + out.pos > most)
        fail(Code::limit, "the zstd stream at byte ", item.offset, " holds over ", most, " bytes");
      scratch.write(place.end(), std::span(buffer).first(out.pos));
      place.size += out.pos;
      is_between_frames = status == 0;
    }
  }
  if (!is_between_frames)
    fail(Code::damaged, "the zstd stream at byte ", item.offset, " is truncated");
  return place;
}

}  // namespace optstate::detail
