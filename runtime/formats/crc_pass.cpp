#include "formats/crc_pass.hpp"

#include <algorithm>

namespace optstate::detail {

std::vector<std::uint32_t> render_with_crcs(const Image& image, std::span<const Block> runs,
                                            Bound bound, const WorkOptions& work,
                                            const ChunkSink& write) {
  struct Part {
    std::size_t run;
    std::uint64_t size;
    std::uint64_t crc;
  };
  std::vector<std::vector<Part>> parts(image.chunks.size());
  render(image, bound, work, [&](std::size_t i, std::span<const std::byte> bytes) {
    const Block& chunk = image.chunks[i];
    auto run = std::ranges::upper_bound(runs, chunk.offset, {}, &Block::end);
    for (; run != runs.end() && run->offset < chunk.end(); ++run) {
      const std::uint64_t begin = std::max(run->offset, chunk.offset);
      const std::uint64_t size = std::min(run->end(), chunk.end()) - begin;
      parts[i].push_back({static_cast<std::size_t>(run - runs.begin()), size,
                          checksum_of(Checksum::crc32, bytes.subspan(begin - chunk.offset, size))});
    }
    if (write) write(i, bytes);
  });
  std::vector<std::uint32_t> crcs(runs.size());
  for (const std::vector<Part>& chunk : parts) {
    for (const auto& [run, size, crc] : chunk)
      crcs[run] = static_cast<std::uint32_t>(
          size == runs[run].size ? crc : join_crc32(crcs[run], crc, size));
  }
  return crcs;
}

}  // namespace optstate::detail
