#include "sharding/claims.hpp"

#include "sharding/message.hpp"

namespace optstate::detail {

void Claims::add(const Value& claims) {
  const std::vector<std::int64_t> numbers = unpacked(claims);
  for (at::IntArrayRef rest(numbers); !rest.empty();) {
    Claimed& item = items_.at(rest[0]);
    const auto dims = static_cast<std::size_t>(std::max<std::int64_t>(rest[1], 0));
    if (rest[1] < 0) {
      item.whole = true;
    } else {
      item.boxes_by_shape[rest.slice(2, dims).vec()].insert(rest.slice(2 + dims, 2 * dims).vec());
    }
    rest = rest.slice(2 + (3 * dims));
  }
}

std::vector<std::int64_t> Claims::unclaimed() const {
  std::vector<std::int64_t> positions;
  for (std::int64_t i = 0; i < std::ssize(items_); ++i) {
    if (!items_[i].whole && items_[i].boxes_by_shape.empty()) positions.push_back(i);
  }
  return positions;
}

Map Claims::faults(bool allow_gaps) const {
  Map faults;
  for (std::size_t i = 0; i < items_.size(); ++i) {
    // With several shapes, some rank finds that its own is not the saved one.
    if (items_[i].boxes_by_shape.size() != 1) continue;
    const auto& [shape, places] = *items_[i].boxes_by_shape.begin();
    std::vector<Box> boxes;
    for (const at::IntArrayRef place : places)
      boxes.push_back({c10::DimVector(place.slice(0, shape.size())),
                       c10::DimVector(place.slice(shape.size()))});
    const std::optional<std::string> fault = tiling_fault(shape, boxes);
    if (!fault || ((allow_gaps || items_[i].whole) && fault->starts_with("a gap"))) continue;
    faults.insert(i, *fault);
  }
  return faults;
}

}  // namespace optstate::detail
