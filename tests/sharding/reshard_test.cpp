// Saves on some ranks, loads on others, and compares with plain slicing.
#include <fcntl.h>

#include <mutex>
#include <random>
#include <set>

#include "state/box.hpp"
#include "storage/posix/os.hpp"
#include "support/ranks.hpp"

namespace optstate::test {
namespace {

using Layout = std::vector<Slices>;  // By rank.

// Cuts at random places along random dimensions, so that the result need not be a grid.
void cut_at_random(Slice slice, int depth, std::mt19937& random, Slices& out) {
  if (depth == 0 || random() % 4 == 0) {
    const auto same_box = [&](const Slice& other) {
      return other.local_name() == slice.local_name();
    };
    if (std::ranges::none_of(out, same_box)) out.push_back(slice);
    return;
  }
  const std::size_t dim = random() % slice.sizes.size();
  const std::int64_t length = slice.sizes[dim];
  slice.sizes[dim] = static_cast<std::int64_t>(random() % (length + 1));
  cut_at_random(slice, depth - 1, random, out);
  slice.offsets[dim] += slice.sizes[dim];
  slice.sizes[dim] = length - slice.sizes[dim];
  cut_at_random(slice, depth - 1, random, out);
}

Layout random_layout(const Named& whole, std::mt19937& random) {
  Layout layout(1 + (random() % 5));
  for (const auto& [name, tensor] : whole) {
    const auto style = random() % 5;
    Slices boxes = {{name}};
    if (style >= 2 && tensor.dim() > 0) {
      boxes.clear();
      cut_at_random({name, std::vector<std::int64_t>(tensor.dim()), tensor.sizes().vec()}, 3,
                    random, boxes);
    }
    for (const Slice& box : boxes) {
      const std::size_t owner = random() % layout.size();
      for (std::size_t rank = 0; rank < layout.size(); ++rank) {
        if (rank == owner || style == 0 || (style == 2 && random() % 2 == 0))
          layout[rank].push_back(box);
      }
    }
  }
  return layout;
}

struct Weights {
  Named params;
  const Named& named_parameters() const { return params; }
  static Named named_buffers() { return {}; }
};

void save_layout(const std::filesystem::path& path, const Trainer<>& whole, const Layout& layout,
                 bool in_background = false) {
  const StateDict state = whole.handle.state_dict();
  on_all_ranks(static_cast<int>(layout.size()), [&](Ranks& ranks) {
    Trainer local(local_params(whole.params, layout[ranks.rank()], ranks));
    local.handle.load_state_dict(sliced_state(state, layout[ranks.rank()]));
    Weights weights{local.params};
    Checkpoint checkpoint;
    checkpoint.add("model", weights).add("optimizer", local.handle);
    if (!in_background) return void(checkpoint.save(path, {.ranks = &ranks}));
    SaveHandle pending = checkpoint.save_async(path, {.ranks = &ranks});
    train(local.optimizer, local.params, 0, 1);
    pending.wait();
  });
}

void check_layout_loads(const std::filesystem::path& path, const Trainer<>& whole,
                        const Layout& layout, LoadMode mode, int steps) {
  std::vector<std::pair<Value, Value>> loaded(layout.size());
  on_all_ranks(static_cast<int>(layout.size()), [&](Ranks& ranks) {
    Trainer local(local_params(whole.params, layout[ranks.rank()], ranks), steps,
                  torch::optim::AdamWOptions(0.5));
    for (const auto& entry : local.params) entry.second.detach().fill_(7);
    Weights weights{local.params};
    Checkpoint()
        .add("model", weights)
        .add("optimizer", local.handle)
        .load(path, {.mode = mode, .ranks = &ranks});
    loaded[ranks.rank()] = {weights_of(local.params), frozen(local.handle)};
  });
  for (std::size_t rank = 0; rank < layout.size(); ++rank) {
    if (layout[rank].empty()) continue;
    Map weights;
    for (const Slice& slice : layout[rank])
      weights[slice.local_name()] = slice.of(param(whole.params, slice.name));
    REQUIRE(loaded[rank].first == Value(weights));
    REQUIRE(loaded[rank].second == frozen(sliced_state(whole.handle.state_dict(), layout[rank])));
  }
}

Layout chunked(const Named& whole, int dim, int size) {
  Layout layout(size);
  for (int rank = 0; rank < size; ++rank) {
    for (const auto& entry : whole)
      layout[rank].push_back(chunk_of(whole, entry.first, dim, rank, size));
  }
  return layout;
}

TEST_CASE("random partitions reshard as plain slicing does", "[soak]") {
  for (int seed = 0; seed < rounds(40); ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    const TempDir dir;
    const Trainer whole(make_params({{"matrix", {7, 5}},
                                     {"cube", {3, 4, 5}},
                                     {"vector", {6}},
                                     {"scalar", {}},
                                     {"nothing", {0, 3}}},
                                    seed % 3 == 0 ? at::kBFloat16 : at::kFloat),
                        2);
    save_layout(dir / "run", whole, random_layout(whole.params, random), seed % 2 == 0);
    for (const LoadMode mode : kAllModes)
      check_layout_loads(dir / "run", whole, random_layout(whole.params, random), mode,
                         static_cast<int>(random() % 2));
  }
}

TEST_CASE("shards of many chunks reshard across rows and columns") {
  const TempDir dir;
  const Trainer whole(make_params({{"tall", {1500, 700}}, {"wide", {3, 600'001}}}), 1);
  const int saved_dim = GENERATE(0, 1);
  save_layout(dir / "run", whole, chunked(whole.params, saved_dim, 2));
  check_layout_loads(dir / "run", whole, chunked(whole.params, 1 - saved_dim, 3), LoadMode::direct,
                     0);
  check_layout_loads(dir / "run", whole, chunked(whole.params, 1, 3), LoadMode::in_place, 1);
}

TEST_CASE("an unsharded file loads onto ranks, and a sharded one with no ranks") {
  const TempDir dir;
  Trainer whole(make_params({{"w", {6, 4}}, {"v", {2, 9}}}), 2);
  Weights weights{whole.params};
  for (const char* name : {"run.optstate", "run.pt", "run.safetensors"}) {
    Checkpoint().add("model", weights).add("optimizer", whole.handle).save(dir / name);
    check_layout_loads(dir / name, whole, chunked(whole.params, 1, 4), LoadMode::map, 0);
  }
  save_layout(dir / "sharded", whole, chunked(whole.params, 0, 4));
  Named renamed = reversed_copy(whole.params);
  renamed[0].first = "u";
  Trainer target(renamed);
  const Renames rules = {Rename::prefix("v", "u")};
  const LoadReport report = load(dir / "sharded", target.handle, {.renames = rules});
  CHECK(frozen(target.handle) == frozen(rename(whole.handle.state_dict(), rules)));
  CHECK(report.renamed.size() == 1);
  CHECK(report.payload_verified);
  CHECK_THAT(error_of([&] { load(dir / "sharded", target.handle); }).what(),
             ContainsSubstring("u: not in the file"));
}

TEST_CASE("a rank opens only the files, and reads only the chunks, that it needs") {
  struct Watcher : detail::Os {
    int open(const char* path, int flags, mode_t mode) override {
      const std::scoped_lock lock(mutex);
      const std::string name = std::filesystem::path(path).filename();
      opened.insert(name.substr(0, name.find('.')));
      return Os::open(path, flags, mode);
    }
    ssize_t pread(int fd, void* data, std::size_t size, off_t offset) override {
      bytes += size;
      return Os::pread(fd, data, size, offset);
    }
    std::mutex mutex;
    std::set<std::string> opened;
    std::atomic<std::size_t> bytes = 0;
  } os;
  const TempDir dir;
  const Trainer whole(make_params({{"w", {16, 262'144}}}), 1);  // A row is one chunk.
  save_layout(dir / "run", whole, chunked(whole.params, 0, 4));
  Ranks alone({}, 0, 1);
  const Slices middle = {{"w", {7, 0}, {2, 262'144}}};
  Trainer local(local_params(whole.params, middle, alone));
  const detail::ScopedOs scoped(os);
  CHECK_THAT(error_of([&] { load(dir / "run", local.handle, {.ranks = &alone}); }).what(),
             ContainsSubstring("w: the shards that would load it have a gap"));
  os.bytes = 0;
  load(dir / "run", local.handle, {.allow_unexpected = true, .ranks = &alone});
  CHECK(frozen(local.handle) == frozen(sliced_state(whole.handle.state_dict(), middle)));
  CHECK(os.opened == std::set<std::string>{"manifest", "rank-1", "rank-2"});
  CHECK(os.bytes >> 20U == 4);  // Two rows of two moments.
}

TEST_CASE("replicated state is written once, spread over the ranks") {
  const TempDir dir;
  const Trainer whole(make_params({{"a", {70'000}}, {"b", {70'000}}, {"c", {70'000}}}), 1);
  save_layout(dir / "run", whole, Layout(3, {{"a"}, {"b"}, {"c"}}));
  std::vector<std::uintmax_t> tensors_in_file;
  for (const auto& file : std::filesystem::directory_iterator(dir / "run"))
    tensors_in_file.push_back(file.file_size() / 280'000);
  std::ranges::sort(tensors_in_file);
  CHECK(tensors_in_file == std::vector<std::uintmax_t>{0, 3, 3, 3});
}

TEST_CASE("tiling faults agree with counting each element", "[soak]") {
  std::mt19937 random(1);
  int faults = 0;
  for (int round = 0; round < rounds(500); ++round) {
    Slices slices;
    cut_at_random({"t", {0, 0}, {4, 5}}, 3, random, slices);
    // Moving a box keeps the total, so the sum of sizes alone would not notice.
    Slice& moved = slices[random() % slices.size()];
    moved.offsets[0] = static_cast<std::int64_t>(random() % (5 - moved.sizes[0]));
    const at::Tensor counts = at::zeros({4, 5});
    std::vector<detail::Box> boxes;
    for (const auto& [name, offsets, sizes] : slices) {
      counts.narrow(0, offsets[0], sizes[0]).narrow(1, offsets[1], sizes[1]).add_(1);
      boxes.push_back({{offsets[0], offsets[1]}, {sizes[0], sizes[1]}});
    }
    const bool has_fault = detail::tiling_fault({4, 5}, boxes).has_value();
    REQUIRE(has_fault == !counts.eq(1).all().item<bool>());
    faults += has_fault ? 1 : 0;
  }
  CHECK(faults > 20);
}

}  // namespace
}  // namespace optstate::test
