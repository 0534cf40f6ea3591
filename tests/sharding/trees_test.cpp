// Entries that are neither modules nor optimizers.
#include "support/catch.hpp"
#include "support/ranks.hpp"

namespace optstate::test {
namespace {

struct ShardedAverage {
  std::map<std::string, at::Tensor> weights;
  std::vector<at::Tensor> others;
  std::int64_t updates = 0;
};

at::Tensor declared_chunk(const at::Tensor& whole, int dim, Ranks& ranks) {
  const Slice slice = chunk_of({{"w", whole}}, "w", dim, ranks.rank(), ranks.size());
  const at::Tensor local = slice.of(whole).clone();
  ranks.declare(local, {whole.sizes().vec(), slice.offsets});
  return local;
}

TEST_CASE("declared shards in a struct are resharded, and stay the declared tensors") {
  const TempDir dir;
  const at::Tensor whole = at::arange(30.0).view({5, 6});
  on_all_ranks(2, [&](Ranks& ranks) {
    ShardedAverage average{
        {{"a/b", declared_chunk(whole, 0, ranks)}}, {declared_chunk(-whole, 1, ranks)}, 7};
    Checkpoint checkpoint;
    checkpoint.add("average", average).save(dir / "run", {.ranks = &ranks});
  });
  on_all_ranks(3, [&](Ranks& ranks) {
    const at::Tensor zeros = at::zeros_like(whole);
    ShardedAverage average{{{"a/b", declared_chunk(zeros, 1, ranks)}},
                           {declared_chunk(zeros, 0, ranks)}};
    Checkpoint checkpoint;
    checkpoint.add("average", average).load(dir / "run", {.ranks = &ranks});
    checkpoint.save(dir / "again", {.ranks = &ranks});
  });
  ShardedAverage merged;
  Checkpoint checkpoint;
  checkpoint.add("average", merged).load(dir / "again");
  CHECK(merged.weights.at("a/b").equal(whole));
  CHECK(merged.others.at(0).equal(-whole));
  CHECK(merged.updates == 7);

  CHECK_THAT(error_on_all_ranks(2,
                                [&](Ranks& ranks) {
                                  at::Tensor local = declared_chunk(whole, 0, ranks);
                                  Checkpoint bare;
                                  bare.add("w", local).save(dir / "bare", {.ranks = &ranks});
                                  local = local.clone();
                                  bare.load(dir / "bare", {.ranks = &ranks});
                                }),
             ContainsSubstring("w: is no shard here"));
}

TEST_CASE("a value for each rank of a mesh follows that mesh, or is dealt out anew") {
  const TempDir dir;
  // Neighbours are one rank of the mesh, if there are more processes.
  const auto run = [&](int size, int mesh_size, bool saves, LoadOptions own = {}) {
    std::vector<std::int64_t> places(size, -1);
    on_all_ranks(size, [&](Ranks& ranks) {
      LoadOptions options = own;
      options.per = {ranks.rank() * mesh_size / size, mesh_size};
      if (saves) places[ranks.rank()] = 10 + options.per->rank;
      Checkpoint checkpoint;
      checkpoint.add("place", places[ranks.rank()], options);
      if (saves) return void(checkpoint.save(dir / "run", {.ranks = &ranks}));
      checkpoint.load(dir / "run", {.ranks = &ranks});
    });
    return places;
  };
  using Places = std::vector<std::int64_t>;
  run(4, 2, true);
  CHECK(run(2, 2, false) == Places{10, 11});
  CHECK(run(6, 2, false) == Places{10, 10, 10, 11, 11, 11});
  CHECK(run(3, 3, false, {.on_other_ranks = OtherRanks::first}) == Places{10, 10, 10});
  CHECK(run(3, 3, false, {.on_other_ranks = OtherRanks::keep_live}) == Places{-1, -1, -1});
  const Deal last = [](const std::vector<Value>& all_saved) { return all_saved.back(); };
  CHECK(run(1, 1, false, {.on_other_ranks = last}) == Places{11});

  std::int64_t place = 0;
  Checkpoint checkpoint;
  checkpoint.add("place", place, {.per = MeshRank{0, 1}});
  CHECK_THAT(error_of([&] { checkpoint.load(dir / "run"); }).what(),
             ContainsSubstring("saved for 2 ranks of a mesh, and that now has 1"));
  CHECK_THAT(error_of([&] { checkpoint.add("other", place, {.per = MeshRank{2, 2}}); }).what(),
             ContainsSubstring("no rank 2 among 2"));
}

}  // namespace
}  // namespace optstate::test
