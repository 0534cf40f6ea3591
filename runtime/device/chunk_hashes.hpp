#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <vector>

namespace optstate::detail {

/// For each dense tensor, a hash of every kChunkBytes of its elements in row-major order. They are
/// the same on any device. A contiguous tensor's whole chunks stay on theirs, if it has room.
std::vector<std::vector<std::int64_t>> chunk_hashes(std::span<const at::Tensor> tensors,
                                                    int max_threads);

}  // namespace optstate::detail
