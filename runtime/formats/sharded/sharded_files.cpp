#include "formats/sharded/sharded_files.hpp"

#include <algorithm>

#include "formats/native/native.hpp"
#include "state/failure.hpp"
#include "storage/posix/file.hpp"

namespace optstate::detail {
namespace {

bool is_rank_file(const std::string& name) {
  if (!name.starts_with("rank-")) return false;
  const std::size_t dot = name.find_first_not_of("0123456789", 5);
  if (dot == std::string::npos) return false;
  const std::string id = name.substr(dot + 1, 16);
  const auto rank = static_cast<int>(std::strtol(name.c_str() + 5, nullptr, 10));
  return is_random_suffix(id) && name == rank_file_name(rank, id);
}

NameSet committed_rank_files(const Location& directory) {
  if (!is_sharded(directory)) return {};
  const Document manifest = read_shard_manifest(directory);
  return rank_files(rank_count_of_document(manifest), id_of_document(manifest));
}

}  // namespace

const SetLayout kShardedSet{
    .index = kShardManifest, .is_part = is_rank_file, .parts_in = committed_rank_files};

std::string rank_file_name(int rank, const std::string& id) {
  return "rank-" + std::to_string(rank) + "." + id + ".optstate";
}

NameSet rank_files(int rank_count, const std::string& id) {
  NameSet names;
  for (int rank = 0; rank < rank_count; ++rank) names.insert(rank_file_name(rank, id));
  return names;
}

// A name that is not listed is asked for, since NFS may have an old listing.
void require_rank_files(const Location& directory, int rank_count, const std::string& id) {
  const std::vector<std::string> listed = directory.list();
  for (int rank = 0; rank < rank_count; ++rank) {
    const std::string name = rank_file_name(rank, id);
    if (!std::ranges::binary_search(listed, name) && !(directory / name).is_taken())
      fail(Code::io, "rank 0 cannot see the file of rank ", rank,
           "; all ranks must save to one directory that they share");
  }
}

bool is_sharded(const Location& path) {
  return !path.path().empty() && (path / kShardManifest).is_taken();
}

Document read_shard_manifest(const Location& directory) {
  Document manifest;
  naming_file(kShardManifest, [&] { manifest = read_native(directory.open_part(kShardManifest)); });
  return manifest;
}

Index index_in(const Document& manifest) {
  Index index;
  naming_file(kShardManifest, [&] { index = index_of_document(manifest); });
  return index;
}

void write_shard_manifest(const Location& directory, const Document& manifest,
                          const Labels& labels) {
  NativeImage(manifest, labels).replace(directory / kShardManifest, {});
}

std::optional<std::string> committed_id(const Location& directory) {
  try {
    return is_sharded(directory) ? id_of_document(read_shard_manifest(directory)) : "";
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace optstate::detail
