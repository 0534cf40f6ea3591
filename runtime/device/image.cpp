#include "device/image.hpp"

#include <algorithm>
#include <cstring>

#include "device/gather.hpp"
#include "device/piece.hpp"
#include "device/value_checks.hpp"
#include "state/failure.hpp"

namespace optstate::detail {
namespace {

void assemble_chunk(const Image& image, const Block& chunk, std::span<std::byte> buffer,
                    Ring& ring) {
  auto extent = image.first_extent_in(chunk);
  std::uint64_t filled = chunk.offset;
  for (; extent != image.extents.end() && extent->offset < chunk.end(); ++extent) {
    image.prefetch_after(*extent);
    if (extent->size == 0) continue;
    const std::uint64_t begin = std::max(extent->offset, chunk.offset);
    const std::uint64_t end = std::min(extent->offset + extent->size, chunk.end());
    std::memset(buffer.data() + (filled - chunk.offset), 0, begin - filled);
    const std::span<std::byte> out = buffer.subspan(begin - chunk.offset, end - begin);
    const std::uint64_t offset = begin - extent->offset;
    if (const std::optional<TensorInfo> info = info_of(extent->source)) {
      gather_bytes(extent->source, {extent->cast_to.value_or(info->dtype), extent->strides}, offset,
                   out, ring);
    } else {
      std::memcpy(out.data(), extent->source.as<Bytes>().data.data() + offset, out.size());
    }
    filled = end;
  }
  std::memset(buffer.data() + (filled - chunk.offset), 0, chunk.end() - filled);
}

void check_chunk(const Image& image, const Block& chunk, std::span<const std::byte> bytes,
                 const ValueChecks& checks) {
  for (auto extent = image.first_extent_in(chunk);
       extent != image.extents.end() && extent->offset < chunk.end(); ++extent) {
    const std::uint64_t begin = std::max(extent->offset, chunk.offset);
    const std::uint64_t end = std::min(extent->offset + extent->size, chunk.end());
    if (const auto* tensor = extent->source.get_if<at::Tensor>())
      checks.inspect(*tensor, bytes.subspan(begin - chunk.offset, end - begin));
  }
}

Streams streams_for(const Image& image) {
  Streams streams;
  for (const Extent& extent : image.extents) {
    if (const auto* tensor = extent.source.get_if<at::Tensor>()) streams.watch(*tensor);
  }
  return streams;
}

// Chunks that a worker assembles before it waits for the devices.
struct Batch {
  std::size_t begin;
  std::size_t end;
  std::uint64_t bytes = 0;
};

std::vector<Batch> batches_of(const std::vector<Block>& chunks, std::uint64_t most_bytes) {
  std::vector<Batch> batches;
  for (std::size_t i = 0, room = 0; i < chunks.size(); ++i) {
    const std::uint64_t size = round_up(chunks[i].size, kBlockBytes);
    if (batches.empty() || size > room) {
      batches.push_back({i, i});
      room = std::max(most_bytes, size);
    }
    room -= size;
    ++batches.back().end;
    batches.back().bytes += chunks[i].size;
  }
  return batches;
}

std::uint64_t total_bytes(const Image& image) {
  std::uint64_t total = 0;
  for (const Block& chunk : image.chunks) total += chunk.size;
  return total;
}

}  // namespace

Extent extent_of(const Value& tensor, bool row_major, std::optional<at::ScalarType> cast_to) {
  const TensorInfo info = *info_of(tensor);
  Extent extent{.source = tensor,
                .strides = Dims(row_major ? row_major_strides(info.shape)
                                          : dense_strides(info.shape, strides_of(tensor))),
                .cast_to = cast_to};
  extent.size = checked_byte_span(cast_to.value_or(info.dtype), info.shape, extent.strides);
  return extent;
}

Extent extent_of_bytes(std::string bytes) {
  const std::uint64_t size = bytes.size();
  return {.size = size, .source = Bytes{std::move(bytes)}};
}

BulkVector<Extent>::const_iterator Image::first_extent_in(const Block& chunk) const {
  return std::ranges::upper_bound(extents, chunk.offset, {},
                                  [](const Extent& e) { return e.offset + e.size; });
}

void Image::prefetch_after(const Extent& extent) const {
  if (const auto* far = ahead_of(extent, extents, 2 * kLookAhead).source.get_if<at::Tensor>())
    prefetch(*far);
  if (const auto* near = ahead_of(extent, extents).source.get_if<at::Tensor>())
    prefetch_storage(*near);
}

void Image::append(Extent extent) {
  extent.offset = size();
  extents.push_back(std::move(extent));
}

void Image::cut_evenly(std::uint64_t start) {
  for (std::uint64_t at = start; at < size(); at += kChunkBytes)
    chunks.push_back({at, std::min(kChunkBytes, size() - at)});
}

void render(const Image& image, Bound bound, const WorkOptions& work, const ChunkSink& sink) {
  const Streams streams = streams_for(image);
  const std::vector<Block>& chunks = image.chunks;
  const std::vector<Batch> batches = batches_of(chunks, streams.all().empty() ? 0 : kSlotBytes);
  run_workers(batches.size(), bound, work, 0, total_bytes(image), [&](TaskQueue& queue) {
    Ring ring(streams, chunks.size() > 8);
    for (auto next = queue.next(0); next; next = queue.next(batches[*next].bytes)) {
      const auto for_each_chunk = [&](const auto& action) {
        std::span<std::byte> rest = ring.buffer(kSlotBytes);
        for (std::size_t i = batches[*next].begin; i < batches[*next].end; ++i) {
          action(i, rest.first(chunks[i].size));
          rest = rest.subspan(round_up(chunks[i].size, kBlockBytes));
        }
      };
      for_each_chunk(
          [&](std::size_t i, auto bytes) { assemble_chunk(image, chunks[i], bytes, ring); });
      ring.drain();
      for_each_chunk([&](std::size_t i, auto bytes) {
        if (work.checks) check_chunk(image, chunks[i], bytes, *work.checks);
        sink(i, bytes);
      });
    }
  });
  if (work.checks) work.checks->require_unbroken();
}

void render_into(const Image& image, std::byte* memory, const WorkOptions& work) {
  if (work.checks) {
    return render(image, Bound::by_cpu, work,
                  [&](std::size_t chunk, std::span<const std::byte> bytes) {
                    std::ranges::copy(bytes, memory + image.chunks[chunk].offset);
                  });
  }
  const Streams streams = streams_for(image);
  const std::vector<Block>& chunks = image.chunks;
  run_workers(chunks.size(), Bound::by_cpu, work, 0, total_bytes(image), [&](TaskQueue& queue) {
    Ring ring(streams, /*is_busy=*/false);
    for (auto next = queue.next(0); next; next = queue.next(chunks[*next].size)) {
      const Block& chunk = chunks[*next];
      assemble_chunk(image, chunk, {memory + chunk.offset, chunk.size}, ring);
    }
    ring.drain();
  });
}

void refuse_changed_tensors() {
  fail(Code::busy, "a tensor changed while it was being saved; change none until save() returns");
}

Cache cache_for_writing(std::uint64_t file_size) {
  return file_size > 8 * kChunkBytes ? Cache::bypass : Cache::use;
}

}  // namespace optstate::detail
