// Finds parameters and optimizer state that are not finite, in the bytes of a save as they pass.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "device/image.hpp"

namespace optstate::detail {

/// What was found, as bits. A file's header holds them.
using NonFinite = std::uint32_t;
inline constexpr NonFinite kNaN = 1;
inline constexpr NonFinite kInfinity = 2;
/// Minus infinity in a parameter, which may be a mask.
inline constexpr NonFinite kMask = 4;

/// By the address of their data, each with whether it is a parameter.
using WatchedTensors = ska::flat_hash_map<const void*, bool>;

/// It needs no tensor once it is made. Thread-safe.
class HealthCheck {
 public:
  HealthCheck() = default;
  HealthCheck(const Image& image, const WatchedTensors& watched);

  /// `bytes` are those of the image from `offset` on.
  NonFinite inspect(std::uint64_t offset, std::span<const std::byte> bytes) const;

 private:
  struct Range {
    std::uint64_t begin;
    std::uint64_t end;
    at::ScalarType dtype;
    bool is_parameter;
  };
  std::vector<Range> ranges_;
};

}  // namespace optstate::detail
