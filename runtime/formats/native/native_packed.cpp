// Writing a compressed file, whose size is known only once its last chunk is done.
#include <algorithm>
#include <atomic>
#include <cstring>

#include "formats/native/native.hpp"
#include "formats/native/packed_stream.hpp"

namespace optstate::detail {
namespace {

std::size_t float_width_of(const Extent& extent) {
  const at::ScalarType part = c10::toRealValueType(info_of(extent.source)->dtype);
  return c10::isFloatingType(part) ? c10::elementSize(part) : 1;
}

class DiscardedOutput final : public Output {
 public:
  void write_with(Cache /*cache*/, std::uint64_t /*offset*/,
                  std::span<const std::byte> /*bytes*/) override {}
  void publish() override {}
};

}  // namespace

std::vector<std::uint8_t> NativeImage::float_widths(const Image& image) {
  std::vector<std::uint8_t> widths;
  for (const Block& chunk : image.chunks) {
    std::array<std::uint64_t, sizeof(double) + 1> bytes_by_width{0, 1};
    for (auto extent = image.first_extent_in(chunk);
         extent != image.extents.end() && extent->offset < chunk.end(); ++extent)
      bytes_by_width.at(float_width_of(*extent)) += extent->size;
    widths.push_back(std::ranges::max_element(bytes_by_width) - bytes_by_width.begin());
  }
  return widths;
}

Header NativeImage::replace_packed(const Location& target, const WorkOptions& work) const {
  const std::uint64_t start = header_.payload_offset();
  const Cache cache = cache_for_writing(size());
  const Mapping memory(start);
  const std::span<std::byte> front(memory.data(), start);
  Header header = header_;

  // Fills in the front. If that was sent ahead, each chunk must turn out as it did before.
  const auto write_chunks = [&](Output& file, const WorkOptions& options, bool is_front_sent) {
    PackedStream stream(file, cache, start);
    std::atomic<NonFinite> non_finite = header_.non_finite;
    std::atomic<std::uint64_t> stored_size = 0;
    const Bound local = cache == Cache::bypass ? Bound::by_storage : Bound::by_cpu;
    visit_chunks(bound_for(file, local), options, [&](std::size_t i, auto bytes) {
      non_finite |= health_.inspect(payload_.chunks[i].offset, bytes);
      Header::Chunk chunk{.size = static_cast<std::uint32_t>(bytes.size()),
                          .checksum = checksum_of(Checksum::xxh3, bytes)};
      std::unique_ptr<Packer> packer = stream.take(i);
      packer->pack(bytes, widths_[i]);
      if (packer->result().size() < bytes.size()) chunk.packed_size = packer->result().size();
      std::byte* const entry = &front[header_.chunk_table_offset() + (i * sizeof chunk)];
      if (is_front_sent && std::memcmp(entry, &chunk, sizeof chunk) != 0) refuse_changed_tensors();
      std::memcpy(entry, &chunk, sizeof chunk);
      stored_size += chunk.stored_size();
      stream.put(i, std::move(packer));
    });
    header.non_finite = non_finite;
    header.payload_size = stored_size;
    seal(header, front);
  };

  const auto in_one_pass = [&](Output& file) {
    write_chunks(file, work, /*is_front_sent=*/false);
    file.write_with(cache, 0, front);
    return start + header.payload_size;
  };
  if (target.replace_up_to(size(), in_one_pass)) return header;

  DiscardedOutput nowhere;
  write_chunks(nowhere, {.max_threads = work.max_threads}, /*is_front_sent=*/false);
  target.replace(start + header.payload_size, [&](Output& file) {
    file.write_with(cache, 0, front);
    write_chunks(file, work, /*is_front_sent=*/true);
  });
  return header;
}

}  // namespace optstate::detail
