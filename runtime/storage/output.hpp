// A Sink as the formats use it: writes may have any size and place, and come from any thread.
#pragma once

#include "storage/input.hpp"

namespace optstate::detail {

/// Throws Error. Where is_sequential(), each thread's writes must rise, and none may be left out
/// for later.
class Output : public Sink {
 public:
  void write(std::uint64_t offset, std::span<const std::byte> bytes) final {
    write_with(Cache::use, offset, bytes);
  }
  virtual void write_with(Cache cache, std::uint64_t offset, std::span<const std::byte> bytes) = 0;

  /// If so, each byte must be written exactly once, and a write may wait for the network.
  virtual bool is_remote() const { return false; }
};

/// With `at_most`, a file ends with its last byte that was written.
enum class Sized : std::uint8_t { exactly, at_most };

/// Gathers writes into the sink's parts. The thread that completes a part sends it. The
/// storage must outlive the result, whose publish() confirms that it holds the new object. Null
/// if the storage must know the exact size.
std::unique_ptr<Output> remote_output(Storage& storage, const std::string& name, std::uint64_t size,
                                      Sized sized);

}  // namespace optstate::detail
