// Cutting tensors that are still in their files, and joining them. No byte is read.
#pragma once

#include <functional>
#include <vector>

#include "state/box.hpp"
#include "state/tensor_info.hpp"

namespace optstate::detail {

struct Piece {
  Box box;
  /// Gives a strided tensor of the box's sizes, the same one each time, on any thread. The first
  /// call may open a file, and throw Error.
  std::function<Stored()> open;
};

/// One tensor made of `pieces`, which must tile `shape`.
Stored assemble(at::ScalarType dtype, at::IntArrayRef shape, std::vector<Piece> pieces);

/// The pieces that make up a stored tensor, moved to `box`. An ordinary tensor is one piece.
std::vector<Piece> pieces_at(const Stored& tensor, const Box& box);

/// The part of a strided tensor that lies in `box`. Opens only the pieces that it touches.
Value window(const Value& tensor, const Box& box);
at::Tensor view_of(const at::Tensor& tensor, const Box& box);

}  // namespace optstate::detail
