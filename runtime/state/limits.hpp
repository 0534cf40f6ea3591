// Caps on what a file may hold, far above real use. Readers and writers both apply them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace optstate::detail {

inline constexpr int kMaxDepth = 64;
inline constexpr std::size_t kMaxRank = 64;
inline constexpr std::uint64_t kMaxManifestBytes = std::uint64_t{1} << 30U;
inline constexpr std::uint64_t kMaxValues = 50'000'000;
/// Python fills lists and dicts in batches, so only the longest tuple counts towards this.
inline constexpr std::uint64_t kMaxPickleStack = 4'000'000;
inline constexpr int kMaxRanks = 1'000'000;
/// How many times its stored bytes a large tensor with repeated elements may stand for.
inline constexpr std::uint64_t kMaxExpansion = 1024;

}  // namespace optstate::detail
