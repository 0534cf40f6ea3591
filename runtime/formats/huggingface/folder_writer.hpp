// Replacing the weights in a folder, so that from_pretrained() finds the old ones or the new.
#pragma once

#include "optstate/export.hpp"
#include "storage/file_set.hpp"

namespace optstate::detail {

inline constexpr const char* kModelConfig = "config.json";
inline constexpr const char* kGenerationConfig = "generation_config.json";

/// What a front end knows of the model, beyond the public options.
struct ExportSettings : ExportOptions {
  /// A folder's own stays, since it may have been tuned by hand.
  std::string generation_config{};
  /// The names that from_pretrained() ties to others, if that is known.
  std::optional<std::vector<std::string>> tied_on_loading{};
};

extern const SetLayout kWeightsSet;

/// For the slices that a rank hands over to the ranks that write the files.
std::string scratch_name(std::int64_t rank, const std::string& id);

/// "5GB", "500 MiB" or a number of bytes. Throws Error for anything else.
std::uint64_t parse_shard_size(const std::string& text);

/// All throw Error.
class WeightsFolder {
 public:
  /// Borrows the settings.
  WeightsFolder(const Location& directory, const ExportSettings& settings)
      : directory_(directory), settings_(settings), files_(directory, kWeightsSet) {}

  /// Locks the folder, and returns the names of so many files. No shard gets a name that is in use.
  std::vector<std::string> begin(std::size_t count);
  /// Call once the shards are durable. `files` has each tensor's.
  void commit_shards(const Dict<std::string>& files, std::uint64_t tensor_bytes);
  /// A single file has no index, so `write` is the atomic step.
  void commit_single(const std::function<void()>& write);

 private:
  void commit(const NameSet& parts, const std::function<void()>& atomic_step);

  Location directory_;
  const ExportSettings& settings_;
  FileSet files_;
  NameSet old_;
};

}  // namespace optstate::detail
