// The simulated accelerator allocates, views and copies, as CUDA does.
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "machine.hpp"

namespace simulated {
namespace {

using at::Tensor;
using std::optional;

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

Tensor empty(at::IntArrayRef shape, optional<at::ScalarType> dtype, optional<at::Layout> /*layout*/,
             optional<at::Device> device, optional<bool> /*pinned*/,
             optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(shape, device_allocator(), kKeys, c10::dtype_or_default(dtype),
                                   format);
}

Tensor empty_strided(at::IntArrayRef shape, at::IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout> /*layout*/, optional<at::Device> device,
                     optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(shape, strides, device_allocator(), kKeys,
                                           c10::dtype_or_default(dtype));
}

Tensor& set(Tensor& tensor, c10::Storage storage, std::int64_t offset, at::IntArrayRef shape,
            at::IntArrayRef strides) {
  TORCH_CHECK(storage.device() == tensor.device(), "Attempted to set the storage of a tensor on ",
              tensor.device(), " to a storage on ", storage.device());
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_storage_keep_dtype(std::move(storage));
  impl.set_storage_offset(offset);
  strides.empty() ? impl.set_sizes_contiguous(shape) : impl.set_sizes_and_strides(shape, strides);
  const std::size_t size =
      at::detail::computeStorageNbytes(shape, tensor.strides(), tensor.itemsize(), offset);
  if (size > tensor.storage().nbytes()) resize_storage(tensor.storage(), size);
  return tensor;
}

const Tensor& resize(const Tensor& tensor, at::IntArrayRef shape,
                     optional<at::MemoryFormat> /*format*/) {
  Tensor same = tensor;
  if (tensor.sizes() != shape) set(same, tensor.storage(), tensor.storage_offset(), shape, {});
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): the operator's signature.
}

void queue_copy(const Tensor& to, const Tensor& from, c10::Stream stream) {
  queue_of(stream).push([a = host_view(to), b = host_view(from)] { a.copy_(b); });
}

void send_run(const Tensor& to, const Tensor& from, bool non_blocking) {
  const Tensor& host = to.is_cpu() ? to : from;
  const c10::Stream stream = current_stream((to.is_cpu() ? from : to).device().index());
  const bool is_direct = is_pinned(host.const_data_ptr());
  count_transfer(to.is_cpu() ? "bytes_out" : "bytes_in", stream.device_index(),
                 static_cast<std::int64_t>(host.nbytes()), is_direct);
  queue_copy(to, from, stream);
  if (!non_blocking || !is_direct) synchronize(stream);
}

// Only one run of bytes can cross. A side that is not one gets a temporary. A cast needs one too,
// which is on the device unless the copy blocks.
void copy_across_bus(const Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.dtype() == from.dtype() && to.strides() == from.strides() &&
      to.is_non_overlapping_and_dense())
    return send_run(to, from, non_blocking);
  const at::ScalarType dtype = (from.is_cpu() == non_blocking ? from : to).scalar_type();
  const Tensor sent = from.to(dtype).contiguous();
  if (to.is_contiguous() && to.scalar_type() == dtype) return send_run(to, sent, non_blocking);
  const Tensor arrived = to.new_empty(to.sizes(), dtype);
  send_run(arrived, sent, non_blocking);
  to.copy_(arrived);
}

Tensor& copy(Tensor& to, const Tensor& source, bool non_blocking) {
  if (to.numel() == 0) return to;
  const Tensor from = source.expand(to.sizes());
  if (to.is_cpu() || from.is_cpu()) return copy_across_bus(to, from, non_blocking), to;
  if (to.device() != from.device()) synchronize(current_stream(from.device().index()));
  queue_copy(to, from, current_stream(to.device().index()));
  return to;
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  Tensor destination = to;
  return copy(destination, from, non_blocking);
}

Tensor resize_and_copy_from(const Tensor& from, const Tensor& to) {
  return copy_from(from, to.is_cpu() ? to : resize(to, from.sizes(), {}), false);
}

void record_stream(Tensor& /*tensor*/, c10::Stream /*stream*/) {}  // No memory is used twice.

}  // namespace

void resize_storage(const c10::Storage& storage, std::size_t size) {
  const c10::DeviceGuard guard(storage.device());
  const auto bytes_of = [&](const c10::Storage& each) {
    Tensor bytes = empty({0}, at::kByte, {}, {}, {}, {});
    return set(bytes, each, 0, {static_cast<std::int64_t>(std::min(size, storage.nbytes()))}, {});
  };
  const c10::Storage next(c10::Storage::use_byte_size_t(), size, device_allocator(), true);
  bytes_of(next).copy_(bytes_of(storage));
  storage.set_data_ptr_noswap(std::move(next.mutable_data_ptr()));
  storage.set_nbytes(size);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Storage_storage_offset", set);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("unfold", at::native::unfold);
  library.impl("view", at::native::view);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("copy_", copy);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", resize_and_copy_from);
  library.impl("record_stream", record_stream);
}

}  // namespace simulated
