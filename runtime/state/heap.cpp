#include "state/heap.hpp"

#include <algorithm>

#include "state/bulk_vector.hpp"

namespace optstate::detail {

// Small blocks take the place of a large one that had huge pages. glibc serves a large one from its
// heap only after a larger one, of up to 32 MiB, was freed.
void prepare_heap(std::size_t bytes) {
  constexpr std::size_t kStep = std::size_t{4} << 20U;
  if (bytes < kStep) return;
  bytes = std::min(bytes, 6 * kStep);
  for (const std::size_t size : {bytes + kStep, bytes}) free_bulk(allocate_bulk(size), size);
}

}  // namespace optstate::detail
