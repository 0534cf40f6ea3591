#include "device/piece.hpp"

#include <algorithm>
#include <cstring>

#include "state/tensor_info.hpp"

namespace optstate::detail {
namespace {

// Below ATen's grain size, so a copy stays on the calling thread. Its thread pool would outlive
// the call, and can hang in a forked child.
constexpr std::int64_t kSerialElements = 32'000;

bool is_lazy(const at::Tensor& tensor) { return tensor.is_conj() || tensor.is_neg(); }

// copy_ lacks kernels for some dtypes, and may change a NaN's bits.
at::ScalarType bits_of_same_size(at::ScalarType dtype) {
  switch (c10::elementSize(dtype)) {
    case 1: return at::kByte;
    case 2: return at::kShort;
    case 4: return at::kInt;
    case 8: return at::kLong;
    default: return dtype;
  }
}

at::Tensor plain_view(const at::Tensor& tensor, bool as_bits, at::IntArrayRef shape,
                      at::IntArrayRef strides, std::int64_t offset) {
  const at::ScalarType dtype = tensor.scalar_type();
  at::Tensor view = tensor_over(tensor.storage(), as_bits ? bits_of_same_size(dtype) : dtype, shape,
                                strides, tensor.storage_offset() + offset);
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

// The tensor's dimensions in the stored order, slowest first, merged where they run on.
struct Dimensions {
  Dimensions(const at::Tensor& tensor, at::IntArrayRef stored_strides) {
    for (const std::int64_t dim : slowest_first(tensor.sizes(), stored_strides)) {
      if (!shape.empty() && strides.back() == tensor.stride(dim) * tensor.size(dim)) {
        shape.back() *= tensor.size(dim);
        strides.back() = tensor.stride(dim);
      } else {
        shape.push_back(tensor.size(dim));
        strides.push_back(tensor.stride(dim));
      }
    }
    if (shape.empty()) shape = strides = {1};
  }

  struct Box {
    c10::DimVector shape;
    at::IntArrayRef strides;
    std::int64_t offset;
  };

  // The largest box that starts at stored element `first` and has at most `most` elements.
  Box box_at(std::int64_t first, std::int64_t most) const {
    std::size_t dim = shape.size() - 1;
    std::int64_t inner = 1;
    while (dim > 0 && first % (inner * shape[dim]) == 0 && inner * shape[dim] <= most) {
      inner *= shape[dim--];
    }
    Box box{c10::DimVector(at::IntArrayRef(shape).slice(dim)), at::IntArrayRef(strides).slice(dim),
            0};
    box.shape[0] = std::min(most / inner, shape[dim] - (first / inner % shape[dim]));
    for (std::size_t i = shape.size(); i-- > 0; first /= shape[i]) {
      box.offset += first % shape[i] * strides[i];
    }
    return box;
  }

  c10::DimVector shape;
  c10::DimVector strides;
};

}  // namespace

c10::DimVector slowest_first(at::IntArrayRef shape, at::IntArrayRef strides) {
  c10::DimVector order;
  for (std::int64_t dim = 0; dim < std::ssize(shape); ++dim) {
    if (shape[dim] > 1) order.push_back(dim);
  }
  std::ranges::sort(order, std::greater(), [&](std::int64_t dim) { return strides[dim]; });
  return order;
}

bool is_byte_for_byte(const at::Tensor& tensor, const StoredAs& stored, const Streams& streams) {
  return tensor.scalar_type() == stored.dtype && !is_lazy(tensor) && !streams.is_staged(tensor) &&
         same_layout(tensor.sizes(), tensor.strides(), stored.strides);
}

void copy_piece(Direction direction, const at::Tensor& tensor, const StoredAs& stored,
                std::uint64_t offset, std::span<std::byte> buffer, Streams& streams) {
  const bool inward = direction == Direction::into_tensor;
  if (is_byte_for_byte(tensor, stored, streams)) {
    if (inward) {
      std::memcpy(static_cast<std::byte*>(tensor.mutable_data_ptr()) + offset, buffer.data(),
                  buffer.size());
    } else {
      std::memcpy(buffer.data(), static_cast<const std::byte*>(tensor.const_data_ptr()) + offset,
                  buffer.size());
    }
    return;
  }
  const bool staged = streams.is_staged(tensor);
  const bool as_bits = tensor.scalar_type() == stored.dtype && !is_lazy(tensor);
  const c10::Storage host = borrowed_storage(buffer);
  const Dimensions dimensions(tensor, stored.strides);
  const auto first = static_cast<std::int64_t>(offset / c10::elementSize(stored.dtype));
  const auto count = static_cast<std::int64_t>(buffer.size() / c10::elementSize(stored.dtype));
  for (std::int64_t done = 0; done < count;) {
    const std::int64_t left = count - done;
    const auto box =
        dimensions.box_at(first + done, staged ? left : std::min(left, kSerialElements));
    const at::Tensor part = plain_view(tensor, as_bits, box.shape, box.strides, box.offset);
    const at::Tensor bytes = tensor_over(host, as_bits ? part.scalar_type() : stored.dtype,
                                         box.shape, row_major_strides(box.shape), done);
    const at::Tensor& to = inward ? part : bytes;
    const at::Tensor& from = inward ? bytes : part;
    if (staged) {
      streams.copy(to, from);
    } else {
      to.copy_(from);
    }
    done += part.numel();
  }
}

void copy_on_this_thread(const at::Tensor& to, const at::Tensor& from, Streams& streams) {
  if (streams.is_staged(to)) {
    const bool as_bits = to.scalar_type() == from.scalar_type() && !is_lazy(to);
    streams.copy(plain_view(to, as_bits, to.sizes(), to.strides(), 0),
                 plain_view(from, as_bits, from.sizes(), from.strides(), 0));
    return;
  }
  if (to.numel() <= kSerialElements) {
    copy_whole(to, from);
    return;
  }
  std::int64_t dim = 0;
  while (to.size(dim) == 1) ++dim;
  const std::int64_t step =
      std::max<std::int64_t>(kSerialElements / (to.numel() / to.size(dim)), 1);
  c10::DimVector shape(to.sizes());
  for (std::int64_t first = 0; first < to.size(dim); first += step) {
    shape[dim] = std::min(step, to.size(dim) - first);
    copy_on_this_thread(plain_view(to, false, shape, to.strides(), first * to.stride(dim)),
                        plain_view(from, false, shape, from.strides(), first * from.stride(dim)),
                        streams);
  }
}

void copy_whole(const at::Tensor& to, const at::Tensor& from) {
  if (to.is_sparse()) {
    to.copy_(from);
    return;
  }
  const bool as_bits = to.scalar_type() == from.scalar_type() && !is_lazy(to) && !is_lazy(from);
  plain_view(to, as_bits, to.sizes(), to.strides(), 0)
      .copy_(plain_view(from, as_bits, from.sizes(), from.strides(), 0));
}

}  // namespace optstate::detail
