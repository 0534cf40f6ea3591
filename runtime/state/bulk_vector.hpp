#pragma once

#include <cstddef>
#include <vector>

namespace optstate::detail {

void* allocate_bulk(std::size_t bytes);
void free_bulk(void* memory, std::size_t bytes) noexcept;

template <class T>
struct BulkAllocator {
  using value_type = T;

  BulkAllocator() = default;
  template <class Other>
  BulkAllocator(const BulkAllocator<Other>& /*other*/) {}
  // NOLINTBEGIN(bugprone-multi-level-implicit-pointer-conversion): items may be pointers.
  T* allocate(std::size_t count) { return static_cast<T*>(allocate_bulk(count * sizeof(T))); }
  void deallocate(T* items, std::size_t count) noexcept { free_bulk(items, count * sizeof(T)); }
  bool operator==(const BulkAllocator&) const = default;
};
// NOLINTEND(bugprone-multi-level-implicit-pointer-conversion)
/// For a list with an item for each tensor of a call. A long one gets huge pages, since the faults
/// of small pages would cost more than the work on its items.
template <class T>
using BulkVector = std::vector<T, BulkAllocator<T>>;

}  // namespace optstate::detail
