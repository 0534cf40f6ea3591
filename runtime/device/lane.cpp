#include "device/lane.hpp"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/StreamGuard.h>

#include <map>

#include "device/arena.hpp"
#include "device/copy.hpp"
#include "device/piece.hpp"
#include "state/tensor_info.hpp"

namespace optstate::detail {
namespace {

bool is_plain_run(const at::Tensor& on_device, at::ScalarType dtype) {
  return on_device.is_contiguous() && on_device.scalar_type() == dtype && !is_lazy(on_device);
}

at::Tensor front_of(const at::Tensor& buffer, std::size_t size) {
  return tensor_over(buffer.storage(), at::kByte, {static_cast<std::int64_t>(size)}, {1});
}

at::Tensor bytes(std::size_t size, at::TensorOptions options) {
  return at::empty({static_cast<std::int64_t>(size)}, options.dtype(at::kByte));
}

void copy_run_by_run(const at::Tensor& to, const at::Tensor& from) {
  if (to.is_contiguous() && from.is_contiguous()) return static_cast<void>(to.copy_(from));
  for (std::int64_t i = 0; i < to.size(0); ++i) copy_run_by_run(to.select(0, i), from.select(0, i));
}

// PyTorch would cast or gather in a temporary on the device. This does it on the host, slowly.
void copy_with_no_device_memory(const at::Tensor& host, const at::Tensor& remote, bool is_inward) {
  const c10::DimVector strides = dense_strides(remote.sizes(), remote.strides());
  const at::Tensor staged = at::empty_strided(remote.sizes(), strides, remote.scalar_type());
  staged._set_conj(remote.is_conj());
  staged._set_neg(remote.is_neg());
  const auto in_memory_order = [order =
                                    slowest_first(remote.sizes(), strides)](const at::Tensor& t) {
    c10::DimVector shape;
    c10::DimVector steps;
    for (const std::int64_t dim : order) {
      shape.push_back(t.size(dim));
      steps.push_back(t.stride(dim));
    }
    return tensor_over(t.storage(), t.scalar_type(), shape, steps, t.storage_offset());
  };
  if (is_inward) copy_on_host(staged, host);
  copy_run_by_run(in_memory_order(is_inward ? remote : staged),
                  in_memory_order(is_inward ? staged : remote));
  if (!is_inward) copy_on_host(host, staged);
}

}  // namespace

at::Tensor Lane::Parcel::in(const at::Tensor& buffer) const {
  return tensor_over(buffer.storage(), dtype, tensor.sizes(), row_major_strides(tensor.sizes()),
                     static_cast<std::int64_t>(offset / c10::elementSize(dtype)));
}

Lane::~Lane() {
  try {
    if (!slots_[0].is_used() && !slots_[1].is_used()) return;
    slots_[0].fence.record();
    slots_[0].fence.wait();
  } catch (...) {  // NOLINT(bugprone-empty-catch): only reached while another failure unwinds.
  }
}

Lane::Slot& Lane::slot_for(std::size_t size, bool is_inward) {
  Slot* slot = &slots_.at(current_);
  const bool fits = round_up(slot->front, kTensorAlignment) + round_up(size, kBlockBytes) <=
                    slot_bytes_ - slot->back;
  if (slot->is_used() && (!fits || slot->is_inward != is_inward)) {
    submit(*slot);
    current_ = 1 - current_;
    slot = &slots_.at(current_);
    complete(*slot);
  }
  if (!slot->pinned.defined()) {
    const c10::DeviceGuard guard(device());
    slot->pinned = bytes(slot_bytes_, at::TensorOptions().pinned_memory(true));
  }
  slot->is_inward = is_inward;
  return *slot;
}

std::size_t Lane::take_from_back(Slot& slot, std::size_t size) const {
  slot.back += round_up(size, kBlockBytes);
  return slot_bytes_ - slot.back;
}

std::span<std::byte> Lane::room(std::size_t size) {
  Slot& slot = slot_for(size, /*is_inward=*/true);
  return {static_cast<std::byte*>(slot.pinned.data_ptr()) + take_from_back(slot, size), size};
}

void Lane::copy(const at::Tensor& to, const at::Tensor& from) {
  const bool is_inward = from.is_cpu();
  const at::Tensor& host = is_inward ? from : to;
  const at::Tensor& remote = is_inward ? to : from;
  const at::ScalarType dtype = host.scalar_type();
  const auto transfer = [&](const at::Tensor& pinned) {
    const c10::StreamGuard guard(stream_);
    (is_inward ? remote : pinned).copy_(is_inward ? pinned : remote, /*non_blocking=*/true);
  };
  if (const at::Tensor& pinned = slots_.at(current_).pinned;
      pinned.defined() && address_of(host) - address_of(pinned) < slot_bytes_)
    return transfer(host);

  const std::size_t size = host.nbytes();
  Slot& slot = slot_for(size, is_inward);
  const bool goes_alone = size >= kLargeTensorBytes && is_plain_run(remote, dtype);
  const Parcel parcel{
      host, dtype, goes_alone ? take_from_back(slot, size) : round_up(slot.front, host.itemsize())};
  if (is_inward) {
    copy_on_host(parcel.in(slot.pinned), host);
  } else {
    slot.arrivals.push_back(parcel);
  }
  if (goes_alone) return transfer(parcel.in(slot.pinned));
  slot.front = parcel.offset + size;
  slot.packed.push_back({remote, dtype, parcel.offset});
}

void Lane::move_packed(Slot& slot) const {
  const auto move = [&](const Parcel& parcel, const at::Tensor& buffer) {
    const at::Tensor place = parcel.in(buffer);
    return slot.is_inward ? std::pair(parcel.tensor, place) : std::pair(place, parcel.tensor);
  };
  try {
    slot.on_device = bytes(slot.front, device());
  } catch (const c10::OutOfMemoryError&) {
    // A full device can still be saved, and loaded in place.
    for (const Parcel& parcel : slot.packed) {
      if (is_plain_run(parcel.tensor, parcel.dtype)) {
        const auto [to, from] = move(parcel, slot.pinned);
        to.copy_(from, /*non_blocking=*/true);
      } else {
        copy_with_no_device_memory(parcel.in(slot.pinned), parcel.tensor, slot.is_inward);
      }
    }
    return;
  }
  const at::Tensor run = front_of(slot.pinned, slot.front);
  if (slot.is_inward) slot.on_device.copy_(run, /*non_blocking=*/true);
  // One kernel copies a whole list, if its tensors are plain and of one dtype.
  std::map<at::ScalarType, std::array<std::vector<at::Tensor>, 2>> lists;
  for (const Parcel& parcel : slot.packed) {
    auto [to, from] = move(parcel, slot.on_device);
    if (is_plain_run(parcel.tensor, parcel.dtype)) {
      lists[parcel.dtype][0].push_back(std::move(to));
      lists[parcel.dtype][1].push_back(std::move(from));
    } else {
      to.copy_(from, /*non_blocking=*/true);
    }
  }
  for (const auto& [dtype, list] : lists) at::_foreach_copy_(list[0], list[1], true);
  if (!slot.is_inward) run.copy_(slot.on_device, /*non_blocking=*/true);
}

void Lane::submit(Slot& slot) const {
  const c10::StreamGuard guard(stream_);
  if (!slot.packed.empty()) move_packed(slot);
  slot.fence.record();
}

void Lane::complete(Slot& slot) {
  if (!slot.is_used()) return;
  slot.fence.wait();
  for (const Parcel& parcel : slot.arrivals) copy_on_host(parcel.tensor, parcel.in(slot.pinned));
  slot.arrivals.clear();
  slot.packed.clear();
  slot.on_device.reset();
  slot.front = slot.back = 0;
}

void Lane::drain() {
  if (slots_.at(current_).is_used()) submit(slots_.at(current_));
  complete(slots_.at(1 - current_));
  complete(slots_.at(current_));
}

}  // namespace optstate::detail
