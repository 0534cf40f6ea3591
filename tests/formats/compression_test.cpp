// Compressed checkpoints. test_compression.py has the command line and Python's own calls.
#include <cstring>
#include <thread>

#include "formats/native/native.hpp"
#include "storage/chunk_codec.hpp"
#include "support/ranks.hpp"
#include "support/watched_storage.hpp"

namespace optstate::test {
namespace {

using detail::Header;
using detail::PackedHead;

Named compressible_params() {
  return make_params({{"big", {700, 1024}}, {"w", {100, 90}}, {"b", {7}}});
}

// The bytes of a compressed file, whose checksums can be made to fit a lie.
struct Forgery {
  explicit Forgery(const std::filesystem::path& path) : bytes(read_file(path)) {}

  template <class T>
  T& at(std::size_t offset) {
    return *reinterpret_cast<T*>(&bytes[offset]);
  }
  Header& header() { return at<Header>(0); }
  Header::Chunk& chunk(std::size_t i) {
    return at<Header::Chunk>(header().chunk_table_offset() + (i * sizeof(Header::Chunk)));
  }
  PackedHead& head() { return at<PackedHead>(header().payload_offset()); }

  std::string sealed() {
    const auto hash = [&](std::size_t begin, std::size_t end) {
      return detail::checksum_of(detail::Checksum::xxh3,
                                 std::as_bytes(std::span(bytes)).subspan(begin, end - begin));
    };
    const std::size_t start = header().payload_offset();
    head().checksum = hash(start + 8, start + chunk(0).packed_size);
    header().checksum = hash(Header::kChecksummedFrom, start);
    return bytes;
  }

  std::string bytes;
};

TEST_CASE("training goes on exactly from a compressed file, in every mode") {
  const TempDir dir;
  const LoadMode mode = GENERATE(from_range(kAllModes));
  Trainer<> source(compressible_params(), 2);
  save(dir / "plain", source.handle);
  save(dir / "a", source.handle, {.compress = true});
  CHECK(file_size(dir / "a") < file_size(dir / "plain") * 9 / 10);
  CHECK(Forgery(dir / "a").header().format_version == 3);
  CHECK(Forgery(dir / "plain").header().format_version == 2);

  Trainer<> target(reversed_copy(source.params));
  if (mode == LoadMode::in_place) target.handle.init_state();
  const LoadReport report = load(dir / "a", target.handle, {.mode = mode});
  CHECK(report.payload_verified);
  CHECK(report.bytes_mapped == 0);
  CHECK((to_string(report).find("not mapped") != std::string::npos) == (mode == LoadMode::map));
  train(source.optimizer, source.params, 2, 4);
  train(target.optimizer, target.params, 2, 4);
  CHECK(weights_of(target.params) == weights_of(source.params));
}

TEST_CASE("equal state compresses to equal bytes, whatever the threads and the storage") {
  const TempDir dir;
  struct Unsized : WatchedStorage {
    std::unique_ptr<Sink> create_up_to(const std::string& name, std::uint64_t most) override {
      return create(name, most);
    }
  } unsized;
  WatchedStorage sized;
  WatchedStorage stream;
  stream.is_sequential = true;
  unsized.part_size = sized.part_size = stream.part_size = GENERATE(700'001, 64 << 20U);
  // One thread falls so far behind that the others must wait for it.
  const Progress lag = [](std::uint64_t done, std::uint64_t) {
    if (done == 0) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    return true;
  };
  Map tree;
  for (int i = 0; i < 60; ++i) tree.insert(std::to_string(i), at::randn({i == 1 ? 600'000 : 9000}));
  write(dir / "a", tree, {.max_threads = 1, .compress = true});
  const std::string expected = read_file(dir / "a");
  for (Storage* storage : std::array<Storage*, 3>{&unsized, &sized, &stream}) {
    write("a", tree, {.max_threads = 12, .progress = lag, .storage = storage, .compress = true});
    std::string bytes(storage->open("a")->size(), '\0');
    storage->open("a")->read(0, std::as_writable_bytes(std::span(bytes)));
    CHECK((bytes == expected));
    CHECK(read("a", {.storage = storage}) == Value(tree));
  }
}

TEST_CASE("a background save compresses what the state was when it began") {
  const TempDir dir;
  Trainer<> trainer(compressible_params(), 1);
  save(dir / "now", trainer.handle, {.compress = true});
  SaveHandle handle = save_async(dir / "later", trainer.handle,
                                 {.overlap = GENERATE(false, true), .compress = true});
  trainer.handle.step();
  handle.wait();
  CHECK((read_file(dir / "later") == read_file(dir / "now")));
}

TEST_CASE("a tensor that changes after it was measured fails the save") {
  const at::Tensor tensor = at::zeros({1 << 20U});
  WatchedStorage storage;
  storage.before = [&](const std::string& kind) {
    if (kind == "create") tensor.normal_();
  };
  CHECK(error_of([&] { write("a", tensor, {.storage = &storage, .compress = true}); }).code() ==
        Code::busy);
  CHECK(storage.inner->open("a") == nullptr);
}

TEST_CASE("ranks reshard a compressed checkpoint, and fetch little more than their own bytes") {
  WatchedStorage storage;
  const Trainer<> whole(make_params({{"w", {3072, 1024}}}), 1);
  const auto on_shards = [&](int count, int dim, const auto& action) {
    on_all_ranks(count, [&](Ranks& ranks) {
      const Slices slices{chunk_of(whole.params, "w", dim, ranks.rank(), count)};
      Trainer<> own(local_params(whole.params, slices, ranks));
      action(own.handle, sliced_state(whole.handle.state_dict(), slices), ranks);
    });
  };
  on_shards(2, 0, [&](Keyed& own, const StateDict& state, Ranks& ranks) {
    own.load_state_dict(state);
    save("a", own, {.ranks = &ranks, .storage = &storage, .compress = true});
  });
  for (const int dim : {1, 0}) {
    storage.bytes_read = 0;
    std::atomic<int> exact = 0;
    on_shards(3, dim, [&](Keyed& own, const StateDict& state, Ranks& ranks) {
      load("a", own, {.ranks = &ranks, .storage = &storage});
      exact += frozen(own) == frozen(state) ? 1 : 0;
    });
    CHECK(exact == 3);
  }
  CHECK(storage.bytes_read < 2 * whole.state("w", "exp_avg").nbytes() * 9 / 10);
}

TEST_CASE("a chunk that claims a wrong size is refused, and nothing is overwritten") {
  const TempDir dir;
  Trainer<> trainer(make_params({{"w", {700, 1024}}}), 1);
  save(dir / "a", trainer.handle, {.compress = true});
  train(trainer.optimizer, trainer.params, 1, 2);
  const Value before = frozen(trainer.handle);
  const auto refusal_of = [&](const std::function<void(Forgery&)>& lie) -> std::string {
    Forgery file(dir / "a");
    REQUIRE(file.chunk(0).packed_size > 0);
    lie(file);
    write_file(dir / "b", file.sealed());
    const Error error = error_of([&] { load(dir / "b", trainer.handle); });
    CHECK(frozen(trainer.handle) == before);
    return error.what();
  };
  const auto wrong_size = ContainsSubstring("do not decompress to the size that they claim");
  const auto shift = [](std::uint32_t& from, std::uint32_t& to) { from -= 4096, to += 4096; };
  CHECK_THAT(refusal_of([&](Forgery& f) { shift(f.chunk(0).size, f.chunk(2).size); }), wrong_size);
  CHECK_THAT(refusal_of([&](Forgery& f) { shift(f.chunk(0).packed_size, f.chunk(1).packed_size); }),
             wrong_size && ContainsSubstring("exp_avg"));
  CHECK_THAT(refusal_of([](Forgery& f) { --f.head().frame_size; }), wrong_size);
  CHECK_THAT(refusal_of([](Forgery& f) { f.head().frame_size = ~0U; }), wrong_size);
  for (const std::uint32_t width : {0, 1, 2, 3, 8, 16})
    CHECK_THAT(refusal_of([&](Forgery& f) { f.head().width = width; }), wrong_size);
  CHECK_THAT(refusal_of([](Forgery& f) { f.chunk(0).size *= 2; }),
             ContainsSubstring("impossible size"));
  CHECK_THAT(refusal_of([](Forgery& f) { f.chunk(1).packed_size = f.chunk(1).size; }),
             ContainsSubstring("impossible compressed size"));
  CHECK_THAT(refusal_of([](Forgery& f) { f.header().format_version = 2; }),
             ContainsSubstring("impossible compressed size"));
  CHECK_THAT(refusal_of([](Forgery& f) { f.chunk(1).packed_size = 0; }),
             ContainsSubstring("do not add up"));
}

TEST_CASE("no flipped bit of a compressed file loads") {
  const TempDir dir;
  write(dir / "a", Map{{"w", at::randn({8192})}, {"n", at::arange(2048)}}, {.compress = true});
  std::string bytes = read_file(dir / "a");
  REQUIRE(bytes.size() < 8192 * 4 + 2048 * 8);
  for (std::size_t at = 8; at < bytes.size(); at += at < 64 ? 1 : 61) {
    CAPTURE(at);
    bytes[at] ^= static_cast<char>(1U << (at % 8));
    write_file(dir / "b", bytes);
    bytes[at] ^= static_cast<char>(1U << (at % 8));
    REQUIRE(error_of([&] { read(dir / "b"); }).code() == Code::damaged);
  }
}

}  // namespace
}  // namespace optstate::test
