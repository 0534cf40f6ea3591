#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include "state/bulk_vector.hpp"
#include "state/tensor_info.hpp"

namespace optstate::detail {

/// Finds the entry of a list that was added for an address, which is how tied tensors are noticed.
/// It is asked once for each tensor of a save or a load. Addresses that rise, as a file's do, are
/// only appended, since hashing them would cost a cache miss each.
class AddressIndex {
 public:
  static constexpr std::uint32_t kNone = -1;

  /// The entry's number, which the caller sets if it is kNone. Valid until the next call.
  std::uint32_t& operator[](std::uint64_t address) {
    if (rising_.empty() || address > rising_.back().address)
      return rising_.emplace_back(Slot{address}).entry;
    Slot& known = *std::ranges::lower_bound(rising_, address, {}, &Slot::address);
    if (known.address == address) return known.entry;
    if (2 * ++used_ > slots_.size()) grow();
    Slot& slot = slot_of(address);
    if (slot.entry != kNone) --used_;
    slot.address = address;
    return slot.entry;
  }

  void reserve(std::size_t count) { rising_.reserve(count); }

 private:
  struct Slot {
    std::uint64_t address = 0;
    std::uint32_t entry = kNone;
  };

  Slot& slot_of(std::uint64_t address) {
    const std::size_t mask = slots_.size() - 1;
    std::size_t i = ((address * 0x9E3779B97F4A7C15U) >> 32U) & mask;
    while (slots_[i].entry != kNone && slots_[i].address != address) i = (i + 1) & mask;
    return slots_[i];
  }

  void grow() {
    BulkVector<Slot> old(std::bit_ceil(4 * used_));
    old.swap(slots_);
    for (const Slot& slot : old) {
      if (slot.entry != kNone) slot_of(slot.address) = slot;
    }
  }

  BulkVector<Slot> rising_;
  BulkVector<Slot> slots_;
  std::size_t used_ = 0;
};

/// The number of `tensor` among the `count` distinct ones so far, or `count` if it is new, as an
/// empty tensor always is. `source_of` gives an earlier one by its number.
template <class SourceOf>
std::size_t distinct_number(AddressIndex& index, const Value& tensor, std::size_t count,
                            SourceOf source_of) {
  if (info_of(tensor)->numel() == 0) return count;
  std::uint32_t& known = index[address_of(tensor)];
  if (known == AddressIndex::kNone) return known = static_cast<std::uint32_t>(count);
  return same_source(source_of(known), tensor) ? known : count;
}

/// Numbers the distinct tensors of a document, so that a writer stores tied ones once.
class DistinctTensors {
 public:
  /// The tensor's number, and whether it is new.
  std::pair<std::size_t, bool> add(const Value& tensor) {
    const std::size_t number = distinct_number(index_, tensor, tensors_.size(),
                                               [&](std::size_t i) { return tensors_[i]; });
    if (number < tensors_.size()) return {number, false};
    tensors_.push_back(tensor);
    return {number, true};
  }
  const std::vector<Value>& all() const { return tensors_; }

 private:
  std::vector<Value> tensors_;
  AddressIndex index_;
};

}  // namespace optstate::detail
