#pragma once

#include "storage/payload.hpp"

namespace optstate::detail {

/// Decompresses an item that DCP's extension ZStandard wrote, to the end of `scratch`, and returns
/// its place there. Throws Error if it is damaged, or has far more than `tensor_bytes`.
Block append_decompressed(const Input& file, const Block& item, std::uint64_t tensor_bytes,
                          File& scratch);

}  // namespace optstate::detail
