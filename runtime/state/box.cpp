#include "state/box.hpp"

#include <c10/util/StringUtil.h>

namespace optstate::detail {
namespace {

using Wide = __uint128_t;
constexpr std::uint64_t kPrime = (std::uint64_t{1} << 61U) - 1;

std::uint64_t scrambled(std::int64_t coordinate, std::size_t dim) {
  std::uint64_t bits = static_cast<std::uint64_t>(coordinate) + ((dim + 1) * 0x9E3779B97F4A7C15U);
  for (int round = 0; round < 3; ++round) bits = (bits ^ (bits >> 31U)) * 0xD6E8FEB86659FD93U;
  return bits % kPrime;
}

// The box's volume once each axis has been warped at random. Such volumes add up to the whole's
// only if every element is covered once, but for a chance of about one in 2^55.
std::uint64_t warped_volume(const Box& box) {
  std::uint64_t volume = 1;
  for (std::size_t dim = 0; dim < box.sizes.size(); ++dim) {
    const std::uint64_t side =
        scrambled(box.end(dim), dim) + kPrime - scrambled(box.offsets[dim], dim);
    volume = static_cast<std::uint64_t>(Wide{volume} * side % kPrime);
  }
  return volume;
}

}  // namespace

Box Box::within(const Box& outer) const {
  Box moved = *this;
  for (std::size_t dim = 0; dim < offsets.size(); ++dim) moved.offsets[dim] -= outer.offsets[dim];
  return moved;
}

bool lies_in(const Box& box, c10::IntArrayRef shape) {
  if (box.offsets.size() != shape.size() || box.sizes.size() != shape.size()) return false;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    if (box.offsets[dim] < 0 || box.sizes[dim] < 0 || box.offsets[dim] > shape[dim] ||
        box.sizes[dim] > shape[dim] - box.offsets[dim]) {
      return false;
    }
  }
  return true;
}

std::optional<Box> intersection(const Box& a, const Box& b) {
  Box shared;
  for (std::size_t dim = 0; dim < a.sizes.size(); ++dim) {
    const std::int64_t begin = std::max(a.offsets[dim], b.offsets[dim]);
    const std::int64_t end = std::min(a.end(dim), b.end(dim));
    if (begin >= end) return std::nullopt;
    shared.offsets.push_back(begin);
    shared.sizes.push_back(end - begin);
  }
  return shared;
}

std::string box_text(const Box& box) {
  std::string text = "[";
  for (std::size_t dim = 0; dim < box.sizes.size(); ++dim) {
    text += (dim == 0 ? "" : ", ") + std::to_string(box.offsets[dim]) + ":" +
            std::to_string(box.end(dim));
  }
  return text + "]";
}

std::optional<std::string> tiling_fault(c10::IntArrayRef shape, std::span<const Box> boxes) {
  const Box whole = Box::whole(shape);
  Wide covered = 0;
  std::uint64_t warped = 0;
  for (const Box& box : boxes) {
    covered += static_cast<std::uint64_t>(box.numel());
    warped = (warped + warped_volume(box)) % kPrime;
  }
  const auto total = static_cast<std::uint64_t>(whole.numel());
  if (covered == total && warped == warped_volume(whole)) return std::nullopt;

  constexpr std::size_t kMostSearched = 2048;
  for (std::size_t i = 0; i < std::min(boxes.size(), kMostSearched); ++i) {
    for (std::size_t j = 0; j < i; ++j) {
      if (intersection(boxes[i], boxes[j]))
        return "an overlap: " + box_text(boxes[j]) + " and " + box_text(boxes[i]);
    }
  }
  if (covered >= total) return "an overlap: some elements are in two shards";
  return c10::str("a gap: they cover ", static_cast<std::uint64_t>(covered), " of the ", total,
                  " elements of ", shape);
}

}  // namespace optstate::detail
