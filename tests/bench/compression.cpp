// For compression.py: the codec on one core, and a compressed file through a store of 100 MB/s.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <ctime>

#include "formats/native/native.hpp"
#include "optstate/read_write.hpp"
#include "storage/packed_file.hpp"

namespace {

using namespace optstate;          // NOLINT(google-build-using-namespace)
using namespace optstate::detail;  // NOLINT(google-build-using-namespace)
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr double kLinkBytesPerSecond = 100e6;

double seconds_of(const std::function<void()>& action) {
  const Clock::time_point start = Clock::now();
  action();
  return Seconds(Clock::now() - start).count();
}

// Other programs' turns on the core do not count.
double cpu_seconds_of(const std::function<void()>& action) {
  const std::clock_t start = std::clock();
  action();
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

// All requests share one link, on which each books the next free time.
void cross_link(std::size_t bytes) {
  static std::mutex link;
  static Clock::time_point free_at;
  const Seconds needed(static_cast<double>(bytes) / kLinkBytesPerSecond);
  std::unique_lock lock(link);
  free_at = std::max(free_at, Clock::now()) + std::chrono::duration_cast<Clock::duration>(needed);
  const Clock::time_point done = free_at;
  lock.unlock();
  std::this_thread::sleep_until(done);
}

struct SlowSource : Source {
  explicit SlowSource(std::shared_ptr<Source> source) : inner(std::move(source)) {}
  std::uint64_t size() const override { return inner->size(); }
  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    cross_link(out.size());
    inner->read(offset, out);
  }
  std::shared_ptr<Source> inner;
};

struct SlowSink : Sink {
  void write(std::uint64_t /*offset*/, std::span<const std::byte> part) override {
    cross_link(part.size());
  }
  void publish() override {}
  bool confirms_itself() const override { return true; }
};

// It reads the local disk, and drops what it is sent.
struct SlowStorage : Storage {
  std::shared_ptr<Source> open(const std::string& name) override {
    return std::make_shared<SlowSource>(local_storage().open(name));
  }
  std::unique_ptr<Sink> create(const std::string& /*name*/, std::uint64_t /*size*/) override {
    return std::make_unique<SlowSink>();
  }
  std::unique_ptr<Sink> create_up_to(const std::string& name, std::uint64_t most) override {
    return needs_size ? nullptr : create(name, most);
  }
  std::vector<std::string> list(const std::string& /*directory*/) override { return {}; }
  void remove(const std::string& /*name*/) override {}

  bool needs_size = false;
};

// As in a save and a load, each chunk is in the cache. Returns the uncompressed size.
double measure_codec(const File& file) {
  const Header header = read_header(file);
  std::vector<Header::Chunk> chunks(header.chunk_count);
  file.read(header.chunk_table_offset(), std::as_writable_bytes(std::span(chunks)));
  Packer packer;
  Unpacker unpacker;
  const Mapping stored(kChunkBytes);
  const Mapping plain(kChunkBytes);
  double bytes = 0;
  double encoding = 0;
  double decoding = 0;
  std::uint64_t offset = header.payload_offset();
  for (const Header::Chunk& chunk : chunks) {
    const std::span from(stored.data(), chunk.stored_size());
    const std::span to(plain.data(), chunk.size);
    file.read(std::exchange(offset, offset + from.size()), from);
    if (chunk.packed_size == 0) continue;
    PackedHead head{};
    std::memcpy(&head, from.data(), sizeof head);
    decoding += cpu_seconds_of([&] { TORCH_CHECK(unpacker.unpack(from, to) == Unpacked::whole); });
    encoding += cpu_seconds_of([&] { packer.pack(to, head.width); });
    TORCH_CHECK(std::ranges::equal(packer.result(), from));
    bytes += chunk.size;
  }
  std::printf("  on one core: encodes %.2f GB/s, decodes %.2f GB/s\n", bytes / encoding / 1e9,
              bytes / decoding / 1e9);
  return bytes;
}

}  // namespace

int main(int /*argc*/, char** argv) {
  const std::string path = argv[1];
  const double raw_seconds = measure_codec(*File::open(path)) / kLinkBytesPerSecond;
  SlowStorage storage;
  Value tree;
  const auto report = [&](const char* what, const std::function<void()>& action) {
    std::printf("  at 100 MB/s, %s: %.3f of the raw bytes' time\n", what,
                seconds_of(action) / raw_seconds);
  };
  const auto save = [&] { write(path, tree, {.storage = &storage, .compress = true}); };
  report("a load", [&] { tree = read(path, {.storage = &storage}); });
  report("a save", save);
  storage.needs_size = true;
  report("a save that must tell its size first", save);
}
