// A file's bytes, described without being assembled, and the parallel code that writes them.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "state/bulk_vector.hpp"
#include "state/tensor_info.hpp"
#include "storage/output.hpp"
#include "storage/payload.hpp"
#include "storage/workers.hpp"

namespace optstate::detail {

struct Extent {
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  /// Bytes, or a tensor in memory or in another file, whose checksums the caller has verified.
  Value source{};
  /// The dense strides that a tensor is written with.
  Dims strides{};
  /// And the dtype, if that is not its own.
  std::optional<at::ScalarType> cast_to{};
};

/// At offset zero. Unless `row_major`, the tensor keeps its order of dimensions.
Extent extent_of(const Value& tensor, bool row_major, std::optional<at::ScalarType> cast_to = {});
Extent extent_of_bytes(std::string bytes);

/// Extents are in order and do not overlap; what lies between them is zero. Chunks are in order,
/// have at most kChunkBytes, and cut no element in two.
struct Image {
  BulkVector<Extent> extents;
  std::vector<Block> chunks;

  std::uint64_t size() const {
    return extents.empty() ? 0 : extents.back().offset + extents.back().size;
  }
  /// Or the first after it, which may be the end.
  BulkVector<Extent>::const_iterator first_extent_in(const Block& chunk) const;
  /// For a pass over the extents that is at this one, and reads their tensors' storages.
  void prefetch_after(const Extent& extent) const;
  /// Each puts its argument right after the last extent.
  void append(Extent extent);
  void append(std::string bytes) { append(extent_of_bytes(std::move(bytes))); }
  /// Cuts the image into chunks of kChunkBytes, from `start` to its end.
  void cut_evenly(std::uint64_t start = 0);
};

/// Receives a chunk's finished bytes on some worker's thread.
using ChunkSink = std::function<void(std::size_t chunk, std::span<const std::byte> bytes)>;

/// Assembles each chunk in a small reused buffer. Waits for the work that the calling thread has
/// queued on the tensors' devices.
void render(const Image& image, Bound bound, const WorkOptions& work, const ChunkSink& sink);

/// Assembles each chunk at its own offset in `memory`.
void render_into(const Image& image, std::byte* memory, const WorkOptions& work);

/// `local` is what bounds the work if the file is on a disk.
inline Bound bound_for(const Output& file, Bound local) {
  return file.is_remote() ? Bound::by_network : local;
}

/// For a file whose checksums were sent ahead, and turned out not to fit its tensors.
[[noreturn]] void refuse_changed_tensors();

/// Small files stay in the page cache, where a load finds them; large ones would only evict.
Cache cache_for_writing(std::uint64_t file_size);

}  // namespace optstate::detail
