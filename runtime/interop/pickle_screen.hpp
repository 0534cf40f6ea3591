#pragma once

#include <cstdint>
#include <string_view>

namespace optstate::detail {

/// Throws Error if the pickle at the front of `bytes` is past a cap, having built none of it: a
/// graph costs some 60 bytes a value. It leaves a malformed pickle for the reader to describe.
void screen_pickle(std::string_view bytes);

/// Throws Error if a pickle of `size` bytes may not be so deep, or stand for so many values.
void require_pickle_within_caps(std::uint64_t size, int levels, std::uint64_t values);

}  // namespace optstate::detail
