// Compiled with -mavx2. It uses no inline function that other files share, since the linker might
// keep this copy for them all.
#define XXH_INLINE_ALL
#undef XXH_PREFETCH_DIST
#define XXH_PREFETCH_DIST 1024  // What read() has just copied is not in the nearest caches.
#include <xxhash.h>

#include "storage/checksum.hpp"

namespace optstate::detail {

std::uint64_t xxh3_avx2(const void* data, std::size_t size) { return XXH3_64bits(data, size); }

}  // namespace optstate::detail
