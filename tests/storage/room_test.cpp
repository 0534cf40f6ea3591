#include "storage/posix/room.hpp"

#include "support/support.hpp"

namespace optstate::test {

TEST_CASE("memory is spare while an eighth of the machine's and of each cgroup's stays free") {
  const TempDir dir;
  const auto fits = [&](std::uint64_t kib) {
    return detail::has_spare_memory(kib << 10U, dir / "proc", dir / "mount");
  };
  CHECK_FALSE(fits(1));
  std::filesystem::create_directories(dir / "proc/self");
  write_file(dir / "proc/meminfo", "MemTotal:  8000 kB\nMemFree:  10 kB\nMemAvailable:  5000 kB\n");
  CHECK(fits(4000));
  CHECK_FALSE(fits(4001));

  std::filesystem::create_directories(dir / "mount/job/step");
  write_file(dir / "proc/self/cgroup", "0::/job/step\n");
  write_file(dir / "mount/job/step/memory.max", "max\n");
  write_file(dir / "mount/job/memory.max", "819200\n");
  write_file(dir / "mount/job/memory.current", "614400\n");
  write_file(dir / "mount/job/memory.stat", "anon 1\ninactive_file 20480\nactive_file 10240\n");
  CHECK(fits(130));
  CHECK_FALSE(fits(131));

  std::filesystem::create_directories(dir / "mount/memory");
  write_file(dir / "proc/self/cgroup", "4:memory:/as/the/host/calls/it\n");
  write_file(dir / "mount/memory/memory.limit_in_bytes", "81920\n");
  write_file(dir / "mount/memory/memory.usage_in_bytes", "61440\n");
  write_file(dir / "mount/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 5120\n");
  CHECK(fits(15));
  CHECK_FALSE(fits(16));
}

TEST_CASE("a disk has no room for more than it holds, or in a folder that is missing") {
  const TempDir dir;
  CHECK_FALSE(detail::has_spare_disk(std::filesystem::space(dir / "").capacity, dir / ""));
  CHECK_FALSE(detail::has_spare_disk(1, dir / "missing"));
}

}  // namespace optstate::test
