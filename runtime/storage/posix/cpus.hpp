// The CPUs that this process may keep busy.
#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace optstate::detail {

/// At least 1. It heeds the affinity and a cgroup's quota.
std::size_t usable_cpus();

/// For a thread of our own. Under OMP_PROC_BIND it would share its parent's one CPU.
void leave_openmp_place();

/// The folders of the cgroups that `membership` lists for this controller, and of their parents.
std::vector<std::filesystem::path> cgroups_of(const std::string& controller,
                                              const std::filesystem::path& membership,
                                              const std::filesystem::path& mount);

/// The tightest quota among those, rounded up.
std::optional<std::size_t> cpu_quota(const std::filesystem::path& membership = "/proc/self/cgroup",
                                     const std::filesystem::path& mount = "/sys/fs/cgroup");

}  // namespace optstate::detail
