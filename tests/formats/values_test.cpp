// Whatever a Value can hold comes back from a file with the same type and bits.
#include <random>

#include "storage/checksum.hpp"
#include "support/support.hpp"

namespace optstate::test {
namespace {

Value through_file(Value value, LoadMode mode, const std::string& extension = ".optstate") {
  const TempDir dir;
  Checkpoint().add("value", value).save(dir / ("file" + extension));
  Value loaded;
  Checkpoint().add("value", loaded).load(dir / ("file" + extension), {.mode = mode});
  return loaded;
}

at::Tensor random_bits(at::ScalarType dtype, std::int64_t count) {
  const auto size = static_cast<std::int64_t>(c10::elementSize(dtype));
  return torch::randint(dtype == at::kBool ? 2 : 256, {count * size}, at::kByte).view(dtype);
}

TEST_CASE("every dtype with plain storage survives") {
  torch::manual_seed(1);
  for (int i = 0; i < static_cast<int>(at::ScalarType::Undefined); ++i) {
    const auto dtype = static_cast<at::ScalarType>(i);
    if (c10::isQIntType(dtype)) continue;
    CAPTURE(dtype);
    const at::Tensor all = random_bits(dtype, 24);
    const auto bytes = [](const at::Tensor& t) {
      return std::string(static_cast<const char*>(t.const_data_ptr()), t.nbytes());
    };
    for (const LoadMode mode : {LoadMode::direct, LoadMode::map}) {
      const List back =
          through_file(List{all.view({4, 6}), all.slice(0, 0, 24, 12), all[5]}, mode).as<List>();
      CHECK(back[0].as<at::Tensor>().scalar_type() == dtype);
      CHECK(bytes(back[0].as<at::Tensor>()) == bytes(all));
      CHECK(bytes(back[1].as<at::Tensor>()) == bytes(all[0]) + bytes(all[12]));
      CHECK(back[2].as<at::Tensor>().dim() == 0);
      CHECK(bytes(back[2].as<at::Tensor>()) == bytes(all[5]));
    }
  }
}

TEST_CASE("every kind of value survives every format") {
  const at::Tensor complex = torch::randn({3, 2}, at::kComplexDouble);
  Map ordered{{"w", torch::ones({2})}};
  ordered.subclass = std::make_shared<Object>(
      Object{"collections", "OrderedDict", Object::Form::call, {}, Map{{"_metadata", 1}}});
  const Value value = Map{
      {"scalars", Tuple{None(), true, 0, 0.0, -0.0, INT64_MIN, INT64_MAX, 255, 65536, -1,
                        std::nan(""), -HUGE_VAL, 0.1}},
      {"text", List{"", std::string("a\0\"é", 5), Bytes{std::string("\xff\0\x80", 3)}, Bytes{}}},
      {0, "integer key"},
      {"0", "string key"},
      {"empty", List{Map(), List(), Tuple(), torch::empty({0, 3})}},
      {"views", List{complex.conj(), at::imag(complex.conj()), complex.t(),
                     torch::arange(3).expand({2, 3})}},
      {"sparse",
       torch::sparse_coo_tensor(torch::tensor({{2, 0, 2}}), torch::randn({3, 2}), {4, 2})},
      {"ordered", ordered},
      {"object", Object{"some.module",
                        "Projector",
                        Object::Form::instance,
                        {},
                        Map{{"matrix", torch::eye(2)}}}}};
  const std::string extension = GENERATE(".optstate", ".pt", ".safetensors");
  CAPTURE(extension);
  const Value back = through_file(value, GENERATE(from_range(kAllModes)), extension);
  for (const auto& [key, item] : value.as<Map>()) CHECK(back.as<Map>().at(key) == item);
}

TEST_CASE("any strides can be saved, and filled from any others") {
  std::mt19937 random(3);
  const auto strided = [&](const std::vector<std::int64_t>& shape) {
    std::vector<std::int64_t> order(shape.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random);
    std::vector<std::int64_t> strides(shape.size());
    std::int64_t next = 1;
    for (const std::int64_t dim : order) {
      strides[dim] = next * (random() % 3 == 0 ? 2 : 1);
      next = strides[dim] * shape[dim];
    }
    return torch::randn({next + 3}).as_strided(shape, strides, 3);
  };
  const TempDir dir;
  for (int round = 0; round < 80; ++round) {
    std::vector<std::int64_t> shape(random() % 5);
    for (std::int64_t& size : shape) size = 1 + static_cast<std::int64_t>(random() % 7);
    // Some span several chunks, whose edges fall inside rows.
    if (round % 8 == 0) shape = {3, 397, 311};
    at::Tensor source = strided(shape);
    at::Tensor target = strided(shape);
    const at::Tensor original = target;
    Checkpoint().add("t", source).save(dir / "file");
    Checkpoint().add("t", target).load(dir / "file", {.mode = LoadMode::in_place});
    CAPTURE(shape, source.strides(), target.strides());
    REQUIRE(original.equal(source));
  }
}

TEST_CASE("what a file cannot hold is refused by path") {
  const TempDir dir;
  Value value = Map{{"q", at::quantize_per_tensor(torch::ones({2}), 0.1, 0, at::kQInt8)},
                    {"m", torch::empty({2}, at::kMeta)}};
  CHECK(lines_of(error_of([&] { Checkpoint().add("v", value).save(dir / "file"); })) ==
        Names{"q: is quantized; save its int_repr() and scale",
              "m: is on the meta device, which holds no data; materialize it first"});
  value = 1;
  for (int depth = 0; depth < 64; ++depth) value = Tuple{value, 0};
  CHECK(through_file(value, LoadMode::direct) == value);
  value = Tuple{value, 0};
  CHECK(error_of([&] { Checkpoint().add("v", value).save(dir / "file"); }).code() == Code::limit);
  CHECK(dir.files().empty());
}

TEST_CASE("equal state gives equal bytes") {
  const TempDir dir;
  const auto params = [] { return make_params({{"large", {900'001}}, {"small", {3}}}); };
  save(dir / "a", Trainer(params(), 2).handle);
  save(dir / "b", Trainer(params(), 2).handle, {.max_threads = 1});
  CHECK(read_file(dir / "a") == read_file(dir / "b"));
}

TEST_CASE("a malformed manifest with a valid checksum is refused or read, and never crashes") {
  const TempDir dir;
  save(dir / "good", Trainer(small_params(), 1).handle);
  const std::string good = read_file(dir / "good");
  std::uint64_t manifest_size = 0;
  std::memcpy(&manifest_size, &good[24], 8);
  std::mt19937 random(5);
  int refused = 0;
  for (int round = 0; round < 3000; ++round) {
    std::string bytes = good;
    for (int i = 0; i <= round % 3; ++i)
      bytes[24 + (random() % (manifest_size + 56))] = static_cast<char>(random());
    const std::uint64_t checksum = detail::checksum_of(
        detail::Checksum::xxh3, std::as_bytes(std::span(bytes)).subspan(16, 4096 - 16));
    std::memcpy(&bytes[8], &checksum, 8);
    write_file(dir / "bad", bytes);
    Trainer target;
    try {
      load(dir / "bad", target.handle, {.mode = kAllModes[round % 4]});
    } catch (const Error&) {
      ++refused;
    }
  }
  CHECK(refused > 2000);
}

TEST_CASE("a file past 4 GiB keeps its last tensor", "[large]") {
  const TempDir dir;
  constexpr std::int64_t kRows = 4100;
  constexpr std::int64_t kColumns = std::int64_t{1} << 17;
  // Expanded, so that the source takes no memory.
  std::vector<at::Tensor> source = {torch::arange(kRows).unsqueeze(1).expand({kRows, kColumns}),
                                    torch::randn({5})};
  Checkpoint().add("t", source).save(dir / "file");
  REQUIRE(std::filesystem::file_size(dir / "file") > (std::uint64_t{1} << 32U));
  std::vector<at::Tensor> target;
  Checkpoint().add("t", target).load(dir / "file", {.mode = LoadMode::direct});
  CHECK(target[1].equal(source[1]));
  CHECK(target[0].select(1, kColumns - 1).equal(torch::arange(kRows)));
}

}  // namespace
}  // namespace optstate::test
