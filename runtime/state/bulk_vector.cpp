#include "state/bulk_vector.hpp"

#include <sys/mman.h>

#include <new>

namespace optstate::detail {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20U;

// Those that it fills at least by half.
std::size_t bytes_in_huge_pages(std::size_t bytes) {
  return (bytes + (kHugePage / 2)) / kHugePage * kHugePage;
}

}  // namespace

void* allocate_bulk(std::size_t bytes) {
  const std::size_t huge = bytes_in_huge_pages(bytes);
  if (huge == 0) return ::operator new(bytes);
  void* const memory = ::operator new(huge > bytes ? huge : bytes, std::align_val_t(kHugePage));
  ::madvise(memory, huge, MADV_HUGEPAGE);
  return memory;
}

void free_bulk(void* memory, std::size_t bytes) noexcept {
  if (bytes_in_huge_pages(bytes) == 0) return ::operator delete(memory);
  ::operator delete(memory, std::align_val_t(kHugePage));
}

}  // namespace optstate::detail
