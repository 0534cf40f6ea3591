// Moves a run of a tensor's stored bytes between the tensor and a host buffer, whatever the
// tensor's strides, dtype and device. No more than the run is ever held in between.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "device/streams.hpp"

namespace optstate::detail {

/// How the file has a tensor: dense, in some order of dimensions.
struct StoredAs {
  at::ScalarType dtype;
  at::IntArrayRef strides;
};

/// The dimensions that have more than one index, slowest first.
c10::DimVector slowest_first(at::IntArrayRef shape, at::IntArrayRef strides);

/// Whether the tensor's memory is those very bytes, so that the host can read or write it as is.
bool is_byte_for_byte(const at::Tensor& tensor, const StoredAs& stored, const Streams& streams);

enum class Direction : std::uint8_t { into_tensor, out_of_tensor };

/// `buffer` stands for the stored bytes from `offset` on, and holds whole elements.
void copy_piece(Direction direction, const at::Tensor& tensor, const StoredAs& stored,
                std::uint64_t offset, std::span<std::byte> buffer, Streams& streams);

/// As copy_whole(), but through `streams` for a staged tensor, and never on ATen's threads.
void copy_on_this_thread(const at::Tensor& to, const at::Tensor& from, Streams& streams);

/// `to.copy_(from)` for any dtype, past autograd.
void copy_whole(const at::Tensor& to, const at::Tensor& from);

}  // namespace optstate::detail
