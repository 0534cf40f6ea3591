// Folders of weights from libtorch: declared shards, failing calls and power losses.
#include "support/failing_os.hpp"
#include "support/power_loss_os.hpp"
#include "support/ranks.hpp"

namespace optstate::test {
namespace {

// Versions 2 and 5 are one file, and the others two shards, so each form follows each.
void export_version(const std::filesystem::path& folder, int version, Ranks* ranks = nullptr) {
  const Named whole{{"a", at::full({2, 2}, 1.0 * version)}, {"b", at::full({2, 2}, 1.0 * version)}};
  Named own = whole;
  if (ranks != nullptr) {
    own = {{"a", whole[0].second.narrow(0, ranks->rank(), 1)}, {"b", whole[1].second}};
    ranks->declare(own[0].second, {{2, 2}, {ranks->rank(), 0}});
  }
  export_model(folder, own,
               {.max_shard_size = version % 3 == 2 ? 32U : 16U, .config = "{}", .ranks = ranks});
}

// 0 for no weights, and -1 for anything but one whole version with its config.
int exported_version(const std::filesystem::path& folder) {
  if (!exists(folder / "model.safetensors") && !exists(folder / "model.safetensors.index.json"))
    return 0;
  try {
    const Map weights = read(folder).as<Map>();
    const at::Tensor all =
        at::cat({weights.at("a").as<at::Tensor>(), weights.at("b").as<at::Tensor>()});
    const bool is_whole = all.min().equal(all.max()) && exists(folder / "config.json") &&
                          read_file(folder / "config.json") == "{}";
    return is_whole ? all.min().item<int>() : -1;
  } catch (const Error&) {
    return -1;
  }
}

TEST_CASE("a module is exported with its buffers, in another dtype, and loads again") {
  const TempDir dir;
  const torch::nn::BatchNorm1d model(3);
  model->running_mean.fill_(0.5);
  export_model(dir / "out", *model,
               {.dtype = at::kHalf, .max_shard_size = 12, .config = R"({"dtype": "float32"})"});
  CHECK(read_file(dir / "out/config.json") == R"({"dtype": "float16"})");
  CHECK(read(dir / "out", {.key = "running_mean"}) == Value(at::full({3}, 0.5, at::kHalf)));
  CHECK(read(dir / "out", {.key = "num_batches_tracked"}) == Value(model->num_batches_tracked));

  torch::nn::BatchNorm1d other(3);
  std::int64_t step = 0;
  Checkpoint()
      .add("model", *other, {.key = ""})
      .add("step", step, {.allow_missing = true})
      .load(dir / "out", {.allow_casts = true});
  CHECK(other->running_mean.equal(model->running_mean));
}

TEST_CASE("ranks export their declared shards, unless those leave a gap") {
  const TempDir dir;
  const std::shared_ptr<Storage> store = memory_storage();
  Storage* const storage = GENERATE(false, true) ? store.get() : nullptr;
  const Named whole = make_params({{"rows", {7, 3}}, {"columns", {4, 5}}});
  const auto export_as = [&](int parts, Ranks& ranks) {
    const Slices slices{chunk_of(whole, "rows", 0, ranks.rank(), parts),
                        chunk_of(whole, "columns", 1, ranks.rank(), 3)};
    export_model(dir / "out", local_params(whole, slices, ranks),
                 {.max_shard_size = 90, .ranks = &ranks, .storage = storage});
  };
  on_all_ranks(3, [&](Ranks& ranks) { export_as(3, ranks); });
  CHECK_THAT(error_on_all_ranks(3, [&](Ranks& ranks) { export_as(4, ranks); }),
             ContainsSubstring("rows: its shards have a gap"));
  CHECK(read(dir / "out", {.storage = storage}) == weights_of(whole));
}

TEST_CASE("ranks write DCP into a store, and it loads on another number of them") {
  const std::shared_ptr<Storage> store = memory_storage();
  const Named whole = make_params({{"w", {7, 3}}});
  const auto own_rows = [&](Ranks& ranks) {
    at::Tensor rows = chunk_of(whole, "w", 0, ranks.rank(), ranks.size()).of(whole[0].second);
    rows = rows.detach().clone();
    ranks.declare(rows, {{7, 3}, chunk_of(whole, "w", 0, ranks.rank(), ranks.size()).offsets});
    return rows;
  };
  on_all_ranks(2, [&](Ranks& ranks) {
    at::Tensor rows = own_rows(ranks);
    Checkpoint().add("w", rows).save(
        "run", {.ranks = &ranks, .format = FileFormat::dcp, .storage = store.get()});
  });
  CHECK(read("run", {.storage = store.get()}) == weights_of(whole));
  std::vector<at::Tensor> loaded(3);
  on_all_ranks(3, [&](Ranks& ranks) {
    loaded[ranks.rank()] = own_rows(ranks).zero_();
    Checkpoint()
        .add("w", loaded[ranks.rank()])
        .load("run", {.ranks = &ranks, .storage = store.get()});
  });
  CHECK(at::cat(loaded).equal(whole[0].second));
}

TEST_CASE("whichever call fails, an export leaves the old weights or the new ones") {
  struct NoSyncs : detail::Os {
    int fsync(int /*fd*/) override { return 0; }
  } quick;
  const detail::ScopedOs quickly(quick);
  const int old = GENERATE(1, 2, 3);
  for (int call = 0;; ++call) {
    CAPTURE(old, call);
    const TempDir dir;
    export_version(dir / "out", old);
    FailingOs os(call, EIO, false, Removals::fail);
    int least = old;
    try {
      const detail::ScopedOs scoped(os);
      export_version(dir / "out", old + 1);
      least = old + 1;
    } catch (const Error& error) {
      REQUIRE(error.code() == Code::io);
    }
    const int found = exported_version(dir / "out");
    REQUIRE((found == least || found == old + 1));
    export_version(dir / "out", 6);
    REQUIRE(exported_version(dir / "out") == 6);
    REQUIRE(std::distance(std::filesystem::directory_iterator(dir / "out"), {}) == 4);
    if (!os.struck()) break;
  }
}

TEST_CASE("a power loss leaves the old weights or the new, and the new once export has returned",
          "[soak]") {
  const TempDir dir;
  std::filesystem::create_directory(dir / "root");
  PowerLossOs os(dir / "root");
  std::vector<std::size_t> returned_at;
  for (const int version : {1, 2, 3, 4}) {
    const detail::ScopedOs scoped(os);
    on_all_ranks(2, [&](Ranks& ranks) { export_version(dir / "root/out", version, &ranks); });
    returned_at.push_back(os.now());
  }
  check_old_or_new_survives(os, returned_at, [](const std::filesystem::path& root) {
    return exported_version(root / "out");
  });
}

}  // namespace
}  // namespace optstate::test
