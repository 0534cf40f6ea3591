// Files as plain trees of values, with no live objects. Thread-safe.
#pragma once

#include <filesystem>
#include <string>

#include "optstate/options.hpp"
#include "optstate/value.hpp"

namespace optstate {

/// Each means what it does in LoadOptions.
struct ReadOptions {
  /// With `map`, tensors are views of the file. Any other mode copies them.
  LoadMode mode = LoadMode::automatic;
  bool verify_payload = true;
  std::string key{};
  int max_threads = 0;
  Progress progress{};
  Storage* storage = nullptr;
};

/// Each means what it does in SaveOptions.
struct WriteOptions {
  int max_threads = 0;
  Progress progress{};
  FileFormat format = FileFormat::automatic;
  Storage* storage = nullptr;
  bool compress = false;
};

/// A checkpoint of any format, as torch.load would give it, with all tensors on the CPU. An
/// optimizer is laid out as its state_dict() in Python, and shards are joined. With `key`, only
/// that part's tensors are read. Nothing in the file is run. Throws Error.
Value read(const std::filesystem::path& path, const ReadOptions& options = {});

/// The inverse of read(), as durable and atomic as save(). Throws Error.
void write(const std::filesystem::path& path, const Value& tree, const WriteOptions& options = {});

}  // namespace optstate
