#pragma once

#include <sys/mman.h>

#include <cstddef>

namespace bench {

/// A hypervisor may take back memory that has been free for seconds, and the first touch of it then
/// costs ten times as much. Touching and freeing some just before the clock starts gives every
/// contender the same kind.
inline void warm_free_memory() {
  constexpr std::size_t kBytes = std::size_t{3} << 29U;
  void* const memory =
      mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return;
  madvise(memory, kBytes, MADV_HUGEPAGE);
  for (std::size_t at = 0; at < kBytes; at += 4096) static_cast<volatile char*>(memory)[at] = 1;
  munmap(memory, kBytes);
}

}  // namespace bench
