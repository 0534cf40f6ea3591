#include "formats/native/payload_plan.hpp"

#include <algorithm>

#include "device/arena.hpp"

namespace optstate::detail {

const Extent& PayloadPlan::add(const Value& tensor) {
  const BulkVector<Extent>& known = image_.extents;
  const std::size_t number =
      distinct_number(distinct_, tensor, known.size(),
                      [&](std::size_t i) -> const Value& { return known[i].source; });
  if (number < known.size()) return known[number];
  Extent extent = extent_of(tensor, /*row_major=*/false);
  const bool large = extent.size >= kLargeTensorBytes;
  if (large || round_up(end_, kTensorAlignment) + extent.size > chunk_start_ + kChunkBytes)
    end_chunk();
  extent.offset = round_up(end_, kTensorAlignment);
  end_ = extent.offset + extent.size;
  if (large) end_chunk();
  return image_.extents.emplace_back(std::move(extent));
}

void PayloadPlan::reserve(std::size_t count) {
  if (count < image_.extents.size()) return;  // Many small entries would each move all the others.
  image_.extents.reserve(image_.extents.size() + count);
  distinct_.reserve(image_.extents.size() + count);
}

void PayloadPlan::end_chunk() {
  end_ = round_up(end_, kBlockBytes);
  for (; chunk_start_ < end_; chunk_start_ = image_.chunks.back().end()) {
    image_.chunks.push_back({chunk_start_, std::min(kChunkBytes, end_ - chunk_start_)});
  }
}

}  // namespace optstate::detail
