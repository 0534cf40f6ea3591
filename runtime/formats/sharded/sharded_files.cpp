#include "formats/sharded/sharded_files.hpp"

#include "formats/native/native.hpp"
#include "state/failure.hpp"
#include "storage/posix/atomic_file.hpp"

namespace optstate::detail {
namespace {

std::optional<std::string> id_of_rank_file(const std::string& name) {
  if (!name.starts_with("rank-")) return std::nullopt;
  const std::size_t dot = name.find_first_not_of("0123456789", 5);
  if (dot == std::string::npos) return std::nullopt;
  const std::string id = name.substr(dot + 1, 16);
  const auto rank = static_cast<int>(std::strtol(name.c_str() + 5, nullptr, 10));
  return is_random_suffix(id) && name == rank_file_name(rank, id) ? std::optional(id)
                                                                  : std::nullopt;
}

}  // namespace

std::string rank_file_name(int rank, const std::string& id) {
  return "rank-" + std::to_string(rank) + "." + id + ".optstate";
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
                          std::optional<double> score) {
  NativeImage(manifest, score).replace(directory / kShardManifest, {});
}

std::optional<std::string> committed_id(const Location& directory) {
  try {
    return is_sharded(directory) ? id_of_document(read_shard_manifest(directory)) : "";
  } catch (const Error&) {
    return std::nullopt;
  }
}

void remove_rank_files(const Location& directory,
                       const std::function<bool(const std::string&)>& is_stale) {
  for (const std::string& name : directory.list()) {
    const std::optional<std::string> id = id_of_rank_file(target_of_temporary(name).value_or(name));
    if (id ? is_stale(*id) : target_of_temporary(name) == kShardManifest)
      (directory / name).remove();
  }
}

void remove_sharded(const Location& directory) {
  {
    const std::shared_ptr<void> lock = directory.lock();
    (directory / kShardManifest).remove();
    directory.sync_directory();
    remove_rank_files(directory, [](const std::string&) { return true; });
  }
  directory.remove_directory_if_empty();
}

}  // namespace optstate::detail
