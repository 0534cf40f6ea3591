// For a pass that reads tensors in an order of its own, and should still read each byte once.
#pragma once

#include <memory>

#include "device/piece.hpp"
#include "optstate/path.hpp"
#include "state/tensor_info.hpp"

namespace optstate::detail {

/// Thread-safe. Its tensors keep alive what they need.
class CheckedReads {
 public:
  CheckedReads();

  /// The same tensor, whose every read verifies the bytes that it takes. Damage is thrown as an
  /// Error that names the `checkpoint`. A checksum that covers more than a chunk, as in a `.pt`
  /// file, takes a pass of its own. So does a tensor that is gathered in another order.
  Value of(const Value& tensor, const std::string& checkpoint) const;

 private:
  class Shared;
  std::shared_ptr<Shared> shared_;
};

/// As gather_bytes() does, for a tensor in a file or on the CPU. An Error gets the `path`.
void read_run(const Value& tensor, const Path& path, const StoredAs& as, std::uint64_t offset,
              std::span<std::byte> out, Ring& ring);

}  // namespace optstate::detail
