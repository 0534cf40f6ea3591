#include "storage/posix/cpus.hpp"

#include <dlfcn.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

namespace optstate::detail {
namespace {

namespace fs = std::filesystem;

template <class Function>
Function* openmp_function(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_DEFAULT, name));
}

// OpenMP made its places from the CPUs that the process had before it bound the main thread.
std::optional<cpu_set_t> openmp_places() {
  const auto binding = openmp_function<int()>("omp_get_proc_bind");
  const auto places = openmp_function<int()>("omp_get_num_places");
  const auto size_of = openmp_function<int(int)>("omp_get_place_num_procs");
  const auto cpus_of = openmp_function<void(int, int*)>("omp_get_place_proc_ids");
  if (!binding || !places || !size_of || !cpus_of || binding() == 0 || places() == 0) return {};
  cpu_set_t all{};
  for (int place = 0; place < places(); ++place) {
    std::vector<int> cpus(size_of(place));
    cpus_of(place, cpus.data());
    for (const int cpu : cpus) CPU_SET(cpu, &all);
  }
  return all;
}

// Asking starts OpenMP, which takes milliseconds, so a thread that may use every CPU does not ask.
std::optional<cpu_set_t> bound_places() {
  static const std::int64_t all = ::sysconf(_SC_NPROCESSORS_CONF);
  cpu_set_t own{};
  if (::sched_getaffinity(0, sizeof own, &own) == 0 && CPU_COUNT(&own) == all) return {};
  static const std::optional<cpu_set_t> places = openmp_places();
  return places;
}

// Version 2 has both numbers in one file. No quota is written "max", or -1 in version 1.
std::optional<std::size_t> quota_in(const fs::path& group) {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return (quota + period - 1) / period;
}

}  // namespace

std::vector<fs::path> cgroups_of(const std::string& controller, const fs::path& membership,
                                 const fs::path& mount) {
  std::vector<fs::path> folders;
  std::ifstream lines(membership);
  for (std::string id, controllers, group; std::getline(lines, id, ':') &&
                                           std::getline(lines, controllers, ':') &&
                                           std::getline(lines, group);) {
    if (!controllers.empty() &&
        ("," + controllers + ",").find("," + controller + ",") == std::string::npos)
      continue;
    // A container sees its own group at the root, whatever the host calls it.
    for (fs::path inside = fs::path(group).relative_path();; inside = inside.parent_path()) {
      folders.push_back(mount / controllers / inside);
      if (inside.empty()) break;
    }
  }
  return folders;
}

std::optional<std::size_t> cpu_quota(const fs::path& membership, const fs::path& mount) {
  std::optional<std::size_t> tightest;
  for (const fs::path& group : cgroups_of("cpu", membership, mount)) {
    if (const auto quota = quota_in(group)) tightest = std::min(*quota, tightest.value_or(*quota));
  }
  return tightest;
}

std::size_t usable_cpus() {
  static const std::optional<std::size_t> quota = cpu_quota();
  cpu_set_t allowed = bound_places().value_or(cpu_set_t{});
  const bool is_known = bound_places() || ::sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  const std::size_t count =
      std::max(1U, is_known ? CPU_COUNT(&allowed) : std::thread::hardware_concurrency());
  return std::min(count, quota.value_or(count));
}

void leave_openmp_place() {
  if (const auto& places = bound_places()) ::sched_setaffinity(0, sizeof *places, &*places);
}

}  // namespace optstate::detail
