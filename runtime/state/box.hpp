// Rectangular parts of a tensor.
#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/DimVector.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <optional>
#include <span>
#include <string>

namespace optstate::detail {

struct Box {
  c10::DimVector offsets{};
  c10::DimVector sizes{};

  static Box whole(c10::IntArrayRef shape) {
    return {c10::DimVector(shape.size(), 0), c10::DimVector(shape)};
  }

  std::int64_t end(std::size_t dim) const { return offsets[dim] + sizes[dim]; }
  std::int64_t numel() const { return c10::multiply_integers(sizes); }
  /// In the coordinates of `outer`.
  Box within(const Box& outer) const;

  bool operator==(const Box& other) const {
    return std::ranges::equal(offsets, other.offsets) && std::ranges::equal(sizes, other.sizes);
  }
};

/// Safe on any numbers. The functions below take only boxes that pass it.
bool lies_in(const Box& box, c10::IntArrayRef shape);

/// Nothing if they share no element.
std::optional<Box> intersection(const Box& a, const Box& b);

/// As a Python subscript: `[0:4, 2:6]`.
std::string box_text(const Box& box);

/// What keeps the boxes from covering each element exactly once: "a gap: ..." or "an overlap: ...".
/// Takes linear time where there is no fault.
std::optional<std::string> tiling_fault(c10::IntArrayRef shape, std::span<const Box> boxes);

}  // namespace optstate::detail
