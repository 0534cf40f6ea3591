// The files of a sharded checkpoint: one for each rank, and a manifest that commits them.
#pragma once

#include <string>

#include "formats/labels.hpp"
#include "formats/sharded/index.hpp"
#include "storage/file_set.hpp"

namespace optstate::detail {

inline constexpr const char* kShardManifest = "manifest.optstate";

extern const SetLayout kShardedSet;

std::string rank_file_name(int rank, const std::string& id);
NameSet rank_files(int rank_count, const std::string& id);
/// For rank 0, once all have written theirs.
void require_rank_files(const Location& directory, int rank_count, const std::string& id);

/// Whether the path is a directory that has a manifest. Throws Error where that cannot be told.
bool is_sharded(const Location& path);

Document read_shard_manifest(const Location& directory);
Index index_in(const Document& manifest);
void write_shard_manifest(const Location& directory, const Document& manifest,
                          const Labels& labels = {});

/// The id in the manifest: empty if there is no manifest, and nothing if it cannot be read.
std::optional<std::string> committed_id(const Location& directory);

}  // namespace optstate::detail
