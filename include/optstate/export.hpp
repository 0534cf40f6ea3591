// A model's weights as a folder that Hugging Face's from_pretrained() opens.
#pragma once

#include <filesystem>

#include "optstate/named_tensors.hpp"
#include "optstate/options.hpp"

namespace optstate {

struct ExportOptions {
  /// What floating-point tensors of 16 bits or more are cast to, as they are written.
  std::optional<at::ScalarType> dtype{};
  /// The most bytes of tensors in one file. A larger tensor gets a file of its own.
  std::uint64_t max_shard_size = 5'000'000'000;
  /// The text of config.json, in which `dtype` is then set. If it is empty, none is written.
  std::string config{};

  // Each means what it does in SaveOptions.
  int max_threads = 0;
  Progress progress{};
  const Ranks* ranks = nullptr;
  bool allow_replica_drift = false;
  Storage* storage = nullptr;
};

namespace detail {
void export_module(const std::filesystem::path& folder, const NamedTensors& parameters,
                   const NamedTensors& buffers, const ExportOptions& options);
}

/// Writes `model.safetensors`, or shards and their index. A tied tensor keeps its first name. The
/// folder holds its old weights or the new ones whatever happens, and its other files stay. With
/// ranks, none holds more than its own shards. Changes nothing in the model. Throws Error.
inline void export_model(const std::filesystem::path& folder, const NamedTensors& weights,
                         const ExportOptions& options = {}) {
  detail::export_module(folder, weights, {}, options);
}

/// For a module (`*model`): its parameters and buffers.
template <class Module>
  requires requires(const Module& module) { module.named_buffers(); }
void export_model(const std::filesystem::path& folder, const Module& module,
                  const ExportOptions& options = {}) {
  detail::export_module(folder, module.named_parameters(), module.named_buffers(), options);
}

}  // namespace optstate
