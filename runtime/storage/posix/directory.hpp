// Directories on the local disk. All throw Error.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "storage/posix/file.hpp"
#include "storage/volume.hpp"

namespace optstate::detail {

/// Refuses a URL or a leading `~`, which would otherwise become a local folder of that name.
void require_local_path(const std::filesystem::path& path);

/// Nothing only if the path is known to name nothing, since files are removed on that answer.
std::optional<struct stat> status_of(const std::filesystem::path& path,
                                     Links links = Links::follow);
bool is_existing_directory(const std::filesystem::path& path, Links links = Links::follow);

/// Sorted. It stops reading once it has the `most`.
std::vector<std::string> list_directory(const std::filesystem::path& directory,
                                        std::uint64_t most = UINT64_MAX);

/// With any missing parents, durably. It may exist already.
void make_directory(const std::filesystem::path& directory);

/// Succeeds where the file system has no way to sync a directory. `context` starts the message.
void sync_directory(const std::filesystem::path& directory, const std::string& context = "");

/// Makes sure that it took effect. False if `from` is gone. Throws Code::unsupported where the file
/// system cannot rename such a thing, as on a mounted bucket.
bool rename_path(const std::filesystem::path& from, const std::filesystem::path& to);

/// It may be gone already.
void remove_file(const std::filesystem::path& path);

}  // namespace optstate::detail
