// Checksums of the runs of a file that a foreign format sets apart.
#pragma once

#include "device/image.hpp"

namespace optstate::detail {

/// Renders the image, gives each chunk to `write` unless that is empty, and returns each run's
/// CRC-32. The runs are in order and do not overlap.
std::vector<std::uint32_t> render_with_crcs(const Image& image, std::span<const Block> runs,
                                            Bound bound, const WorkOptions& work,
                                            const ChunkSink& write = {});

}  // namespace optstate::detail
