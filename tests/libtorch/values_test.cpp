// The C++ types that a checkpoint holds as values.
#include <random>
#include <unordered_set>

#include "support/support.hpp"

namespace optstate::test {

enum class OldStage : std::uint8_t { warmup, train };
enum class NewStage { none = -1, pretrain, warmup, train, far = 1000 };
enum Unscoped { first_way, second_way };

struct OldConfig {
  int batch = 32;
  OldStage stage = OldStage::train;
  std::vector<int> widths = {8, 8};
  std::optional<double> clip = 0.5;
  std::filesystem::path data = "/old";
  std::string same = "same";
};
struct NewConfig {
  int batch = 64;
  NewStage stage = NewStage::pretrain;
  std::vector<std::int64_t> widths = {16};
  std::optional<double> clip;
  std::filesystem::path data = "/new";
  std::string same = "same";
};

struct Standard {
  std::set<std::string, std::greater<>> names;
  std::unordered_set<std::int64_t> seen;
  std::multiset<std::pair<int, int>> pairs;
  std::filesystem::path path;
  std::chrono::nanoseconds elapsed{};
  std::chrono::duration<float> seconds{};
  std::normal_distribution<double> noise;
  std::discrete_distribution<int> choice;
  std::mt19937 engine;
  bool operator==(const Standard&) const = default;
};

struct Bulk {
  std::vector<std::uint8_t> bytes;
  std::vector<std::uint64_t> ids;
  std::vector<std::uint16_t> tokens;
  std::deque<double> losses;
  std::vector<bool> flags;
  std::array<float, 1000> table{};
  std::vector<std::vector<std::byte>> frames;
  bool operator==(const Bulk&) const = default;
};

struct Target {
  std::vector<at::Tensor> weights, buffers;
};
struct Hidden {
  at::Tensor h, c;
};

namespace {

template <class Saved, class Live>
LoadReport carry(Saved saved, Live& live, const LoadOptions& options = {},
                 const std::string& file = "run") {
  const TempDir dir;
  Checkpoint().add("it", saved).save(dir / file);
  return Checkpoint().add("it", live).load(dir / file, options);
}

Names changes_in(const LoadReport& report) {
  Names lines;
  for (const auto& [name, before, after] : report.changed)
    lines.push_back(name + " " + to_string(before) + " " + to_string(after));
  return lines;
}

Bulk bulk_of(std::size_t count, std::uint8_t fill) {
  Bulk bulk{.bytes = std::vector<std::uint8_t>(count, fill),
            .ids = std::vector<std::uint64_t>(count, UINT64_MAX - fill),
            .tokens = std::vector<std::uint16_t>(count, 60'000 + fill),
            .losses = std::deque<double>(count, 0.1 * fill),
            .flags = std::vector<bool>(count, fill == 1),
            .frames = {std::vector<std::byte>(count, std::byte{fill}), {}}};
  bulk.table.fill(fill);
  return bulk;
}

TEST_CASE("a load reports each of a struct's values that it changes") {
  NewConfig live;
  const bool dry_run = GENERATE(false, true);
  Names expected = {"it/batch 64 32", "it/stage 'pretrain' 'train'", "it/widths [16] [8, 8]",
                    "it/clip None 0.5", "it/data '/new' '/old'"};
  if (dry_run) expected.erase(expected.begin() + 2);  // It reads no tensor.
  CHECK(changes_in(carry(OldConfig(), live, {.dry_run = dry_run})) == expected);
  CHECK(live.stage == (dry_run ? NewStage::pretrain : NewStage::train));
  CHECK(carry(live, live).changed.empty());
  std::vector<std::string> many;
  CHECK(changes_in(carry(std::vector<std::string>(100), many)) == Names{"it/size() 0 100"});
}

TEST_CASE("an enum is saved by name, and a number loads too") {
  CHECK(detail::capture(std::tuple(NewStage::none, NewStage::far, second_way, OldStage{7})) ==
        Value(Tuple{"none", 1000, "second_way", 7}));
  OldStage old = OldStage::warmup;
  carry(1, old);
  CHECK(old == OldStage::train);
  CHECK(lines_of(error_of([&] { carry(NewStage::pretrain, old); })) ==
        Names{"it: is 'pretrain', expected one of 'warmup', 'train'"});
  std::vector<NewStage> stages;
  carry(std::vector{NewStage::far, NewStage::none}, stages);
  CHECK((stages == std::vector{NewStage::far, NewStage::none}));
}

TEST_CASE("sets, paths, durations and distributions resume") {
  Standard saved{.names = {"a", "b"},
                 .seen = {5, 1, 9},
                 .pairs = {{1, 2}, {1, 2}},
                 .path = "data/train set",
                 .elapsed = std::chrono::nanoseconds(INT64_MAX - 1),
                 .seconds = std::chrono::duration<float>(0.1F),
                 .noise = std::normal_distribution<double>(0.1, 3),
                 .choice = {1, 2, 5},
                 .engine = std::mt19937(4)};
  saved.noise(saved.engine);  // It now holds the second number of a pair.
  Standard live;
  live.names = {"stale"};
  carry(saved, live, {}, GENERATE("run", "run.pt", "run.safetensors"));
  CHECK(live == saved);
  CHECK(live.noise(live.engine) == saved.noise(saved.engine));
  CHECK(lines_of(error_of([&] { carry(saved.engine, live.noise); })) ==
        Names{"it: is the state of another kind of distribution"});
  carry(Value(Object{"builtins", "set", Object::Form::call, {List{7}}}), live.seen);
  CHECK(live.seen == std::unordered_set<std::int64_t>{7});
}

TEST_CASE("a path that is not UTF-8 resumes from every format") {
  const TempDir dir;
  const std::string file = GENERATE("run", "run.pt", "run.safetensors");
  std::filesystem::path saved = "/data/\xff set";
  std::filesystem::path loaded;
  Checkpoint().add("path", saved).save(dir / file);
  Checkpoint().add("path", loaded).load(dir / file);
  CHECK(loaded == saved);
}

TEST_CASE("a duration keeps its meaning in another unit") {
  std::chrono::seconds seconds{};
  carry(std::chrono::milliseconds(3000), seconds);
  CHECK(seconds.count() == 3);
  CHECK(lines_of(error_of([&] { carry(std::chrono::milliseconds(1500), seconds); })) ==
        Names{"it: is 1.5, expected an integer"});
}

TEST_CASE("containers of numbers load over any length") {
  const Bulk saved = bulk_of(GENERATE(3, 100), 1);
  Bulk live = bulk_of(GENERATE(0, 100), 2);
  SECTION("in each format") { carry(saved, live, {}, GENERATE("run.pt", "run.safetensors")); }
  SECTION("in each mode") { carry(saved, live, {.mode = GENERATE(from_range(kAllModes))}); }
  CHECK(live == saved);
}

TEST_CASE("a vector of numbers is saved from its own memory, in its own size") {
  const TempDir dir;
  std::vector<std::uint8_t> frames(4'000'000, 1);
  CHECK(detail::capture(frames).as<at::Tensor>().data_ptr() == frames.data());
  Checkpoint().add("frames", frames).save(dir / "run");
  CHECK(std::filesystem::file_size(dir / "run") < 4'020'000);
  std::string bytes = read_file(dir / "run");
  bytes[2'000'000] ^= 1;
  write_file(dir / "run", bytes);
  std::ranges::fill(frames, 2);
  CHECK(error_of([&] { Checkpoint().add("frames", frames).load(dir / "run"); }).code() ==
        Code::damaged);
  CHECK(std::ranges::count(frames, 2) == 4'000'000);
}

TEST_CASE("a vector takes a list, or numbers of another type that fit") {
  std::vector<std::uint8_t> live;
  carry(List{1, 2}, live);
  CHECK(live == std::vector<std::uint8_t>{1, 2});
  carry(std::vector<int>(50, 255), live);
  CHECK(live == std::vector<std::uint8_t>(50, 255));
  CHECK(error_of([&] { carry(std::vector{256}, live); }).code() == Code::bad_value);
  CHECK(error_of([&] { carry(std::vector{0.5}, live); }).code() == Code::bad_value);
  CHECK(error_of([&] { carry(at::ones({2, 2}, at::kByte), live); }).code() == Code::wrong_shape);
  std::array<int, 40> fixed{};
  CHECK(error_of([&] { carry(std::vector<int>(41), fixed); }).code() == Code::wrong_shape);
}

TEST_CASE("a frozen network whose tensors a struct holds is filled in place") {
  const torch::nn::BatchNorm1d saved(2);
  const torch::nn::BatchNorm1d live(2);
  for (at::Tensor& weight : live->parameters()) weight.requires_grad_(false);
  saved->weight.detach().add_(1);
  saved->running_mean.add_(1);
  Target target{live->parameters(), live->buffers()};
  if (GENERATE(false, true)) target.weights[0] = live->weight.detach();
  const LoadOptions options{.mode = GENERATE(from_range(kAllModes))};
  carry(Target{saved->parameters(), saved->buffers()}, target, options);
  CHECK(live->weight.equal(saved->weight));
  CHECK(live->running_mean.equal(saved->running_mean));
  CHECK(target.weights[0].is_alias_of(live->weight));
  const torch::nn::BatchNorm1d wider(3);
  CHECK_THAT(error_of([&] {
               carry(Target{wider->parameters(), wider->buffers()}, target, options);
             }).what(),
             ContainsSubstring("other code shares its memory"));
}

TEST_CASE("tensors that only the entries share, and slices of a dataset, are replaced") {
  const Hidden saved{at::ones({3}), at::full({3}, 2.0)};
  const at::Tensor dataset = at::zeros({4, 3});
  Hidden live;
  SECTION("one handle twice") { live.h = live.c = at::zeros({5}); }
  SECTION("views of one tensor") {
    live.h = at::zeros({4}).view({2, 2});
    live.c = live.h.t();
  }
  SECTION("slices") { live = {dataset[0], dataset[1]}; }
  carry(saved, live);
  CHECK(detail::capture(live) == detail::capture(saved));
  CHECK(dataset.eq(0).all().item<bool>());
}

TEST_CASE("a struct's view of another of its tensors is that view after a load") {
  const auto with_view = [](const at::Tensor& whole) { return Hidden{whole.slice(0, 1), whole}; };
  Hidden live = GENERATE(false, true) ? with_view(at::zeros({3})) : Hidden{};
  const std::string file = GENERATE("run", "run.pt");
  carry(with_view(at::arange(3.0)), live, {.mode = GENERATE(from_range(kAllModes))}, file);
  live.h.add_(10);
  CHECK(live.c.equal(at::tensor({0.F, 11.F, 12.F})));
}

TEST_CASE("a learning rate that ends a rounding error below zero saves and loads") {
  const TempDir dir;
  Trainer source;
  auto& options = source.optimizer.param_groups()[0].options();
  const double lr = GENERATE(0.3 - 0.1 - 0.1 - 0.1, 0.3 - 3.0 * 0.1F);
  REQUIRE(lr < 0);
  options.set_lr(lr);
  static_cast<torch::optim::AdamWOptions&>(options).weight_decay(-2.8e-17);
  save(dir / "run", source.handle);
  Trainer target;
  load(dir / "run", target.handle);
  CHECK(target.optimizer.param_groups()[0].options().get_lr() == lr);
  options.set_lr(-1e-3);
  CHECK(error_of([&] { save(dir / "run", source.handle); }).code() == Code::bad_value);
}

}  // namespace
}  // namespace optstate::test
