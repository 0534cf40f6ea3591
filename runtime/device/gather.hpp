#pragma once

#include <cstdint>
#include <span>

#include "device/piece.hpp"
#include "state/tensor_info.hpp"

namespace optstate::detail {

/// Fills `out` with the bytes from `offset` on that a strided tensor, stored or in memory, would
/// have if it were stored `as` that. Verifies nothing, and holds no more than `out` in memory.
void gather_bytes(const Value& tensor, const StoredAs& as, std::uint64_t offset,
                  std::span<std::byte> out, Ring& ring);

}  // namespace optstate::detail
