#include "device/chunk_hashes.hpp"

#include <cstring>

#include "device/copy.hpp"
#include "device/device_sums.hpp"
#include "device/image.hpp"
#include "device/streams.hpp"

namespace optstate::detail {
namespace {

// A whole chunk is hashed by way of its lines' sums, which a device can take too.
constexpr std::size_t kChunkLines = kChunkBytes / (4 * kLineWords);
using LineSums = std::array<std::uint64_t, kChunkLines>;

std::int64_t hash_of_bytes(std::span<const std::byte> bytes) {
  return static_cast<std::int64_t>(checksum_of(Checksum::xxh3, bytes));
}

// The words count as signed, but a compiler vectorizes only the unsigned product.
std::int64_t hash_of_chunk(std::span<const std::byte> bytes) {
  if (bytes.size() < kChunkBytes) return hash_of_bytes(bytes);
  constexpr std::uint32_t kSign = 1U << 31U;
  const auto& keys = line_keys();
  std::uint64_t bias = 0;
  for (const std::uint32_t key : keys) bias += std::uint64_t{key} * kSign;
  LineSums sums{};
  const std::byte* line = bytes.data();
  for (std::uint64_t& result : sums) {
    std::uint64_t sum = 0;
    for (std::size_t i = 0; i < keys.size(); ++i) {
      std::uint32_t word = 0;
      std::memcpy(&word, line + (i * sizeof word), sizeof word);
      sum += std::uint64_t{word ^ kSign} * keys[i];
    }
    result = sum - bias;
    line += sizeof keys;
  }
  return hash_of_bytes(std::as_bytes(std::span(sums)));
}

// For each tensor, those of its whole chunks, or none if the host must take them.
std::vector<std::vector<std::uint64_t>> sums_on_devices(std::span<const at::Tensor> tensors) {
  std::vector<at::Tensor> fronts(tensors.begin(), tensors.end());
  const at::Tensor none = tensor_over(borrowed_storage({}), at::kByte, {0}, {1});
  Streams streams;
  for (at::Tensor& tensor : fronts) {
    const bool suits = !tensor.is_cpu() && tensor.nbytes() >= kChunkBytes && !is_lazy(tensor) &&
                       tensor.is_contiguous() &&
                       tensor.storage_offset() * tensor.itemsize() % 4 == 0 &&
                       reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr()) % 4 == 0;
    const auto size =
        static_cast<std::int64_t>(tensor.nbytes() / kChunkBytes * kChunkBytes / tensor.itemsize());
    tensor = suits ? plain_view(tensor, {size}, {1}, 0) : none;
    streams.watch(tensor);
  }
  std::vector<std::vector<std::uint64_t>> sums(tensors.size());
  for (const c10::Stream& stream : streams.all()) {
    try {
      DeviceSums(fronts, stream.device()).read(sums);
    } catch (const c10::OutOfMemoryError&) {  // NOLINT(bugprone-empty-catch)
    }
  }
  return sums;
}

}  // namespace

std::vector<std::vector<std::int64_t>> chunk_hashes(std::span<const at::Tensor> tensors,
                                                    int max_threads) {
  const std::vector<std::vector<std::uint64_t>> sums = sums_on_devices(tensors);
  std::vector<std::vector<std::int64_t>> hashes(tensors.size());
  std::vector<std::int64_t*> places;  // By chunk of the image.
  Image image;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    at::Tensor rest = tensors[i];
    hashes[i].resize((rest.nbytes() + kChunkBytes - 1) / kChunkBytes);
    std::int64_t* next = hashes[i].data();
    for (std::span lines(sums[i]); !lines.empty(); lines = lines.subspan(kChunkLines))
      *next++ = hash_of_bytes(std::as_bytes(lines.first(kChunkLines)));
    if (!sums[i].empty()) {
      const auto left = static_cast<std::int64_t>(rest.nbytes() % kChunkBytes / rest.itemsize());
      rest = plain_view(rest, {left}, {1}, rest.numel() - left);
    }
    const std::uint64_t start = image.size();
    image.append(extent_of(rest, /*row_major=*/true));
    image.cut_evenly(start);
    while (places.size() < image.chunks.size()) places.push_back(next++);
  }
  render(
      image, Bound::by_cpu, {.max_threads = max_threads},
      [&](std::size_t i, std::span<const std::byte> bytes) { *places[i] = hash_of_chunk(bytes); });
  return hashes;
}

}  // namespace optstate::detail
