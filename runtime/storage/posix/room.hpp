// Whether memory or a disk can hold bytes that a call could also do without.
#pragma once

#include <cstdint>
#include <filesystem>

namespace optstate::detail {

/// Whether an eighth stays free: of the machine's memory, of each cgroup's limit, and of the limit
/// on address space. Cached files count as free.
bool has_spare_memory(std::uint64_t bytes, const std::filesystem::path& proc = "/proc",
                      const std::filesystem::path& cgroups = "/sys/fs/cgroup");

/// Whether an eighth of the folder's file system stays free, or 4 GiB.
bool has_spare_disk(std::uint64_t bytes, const std::filesystem::path& folder);

/// TMPDIR or /tmp, unless that is memory. Then /var/tmp, or an empty path if that is too.
std::filesystem::path temporary_folder_on_disk();

}  // namespace optstate::detail
