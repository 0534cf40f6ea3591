#include "storage/posix/room.hpp"

#include <linux/magic.h>
#include <sys/resource.h>
#include <sys/vfs.h>

#include <algorithm>
#include <fstream>
#include <limits>

#include "storage/posix/cpus.hpp"

namespace optstate::detail {
namespace {

namespace fs = std::filesystem;

// The number after `key` at the start of a line, or the file's first. Zero if there is none.
std::uint64_t figure_in(const fs::path& file, const std::string& key = {}) {
  std::ifstream lines(file);
  for (std::string word; !key.empty() && lines >> word && word != key;)
    lines.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  std::uint64_t figure = 0;
  lines >> figure;
  return figure;
}

}  // namespace

bool has_spare_memory(std::uint64_t bytes, const fs::path& proc, const fs::path& cgroups) {
  bool fits = true;
  const auto heed = [&](std::uint64_t limit, std::uint64_t used, std::uint64_t reclaimable) {
    if (limit > 0 && used + bytes > limit - (limit / 8) + reclaimable) fits = false;
  };
  const std::uint64_t total = figure_in(proc / "meminfo", "MemTotal:") << 10U;
  heed(total, total, figure_in(proc / "meminfo", "MemAvailable:") << 10U);
  if (rlimit space{}; ::getrlimit(RLIMIT_AS, &space) == 0 && space.rlim_cur != RLIM_INFINITY)
    heed(space.rlim_cur, figure_in(proc / "self/status", "VmSize:") << 10U, 0);
  for (const fs::path& group : cgroups_of("memory", proc / "self/cgroup", cgroups)) {
    const auto heed_group = [&](const char* limit, const char* usage, const std::string& prefix) {
      const fs::path stat = group / "memory.stat";
      if (const std::uint64_t most = figure_in(group / limit))
        heed(most, figure_in(group / usage),
             figure_in(stat, prefix + "inactive_file") + figure_in(stat, prefix + "active_file"));
    };
    heed_group("memory.max", "memory.current", "");
    heed_group("memory.limit_in_bytes", "memory.usage_in_bytes", "total_");  // Version 1.
  }
  return fits && total > 0;
}

bool has_spare_disk(std::uint64_t bytes, const fs::path& folder) {
  std::error_code error;
  const fs::space_info disk = fs::space(folder, error);
  return !error && disk.available >= bytes + std::min(disk.capacity / 8, std::uintmax_t{4} << 30U);
}

fs::path temporary_folder_on_disk() {
  std::error_code ignored;
  for (const fs::path& folder : {fs::temp_directory_path(ignored), fs::path("/var/tmp")}) {
    struct statfs about{};
    if (::statfs(folder.c_str(), &about) != 0) return {};
    if (about.f_type != TMPFS_MAGIC) return folder;
  }
  return {};
}

}  // namespace optstate::detail
