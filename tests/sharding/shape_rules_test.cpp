// Which state follows its parameter onto other shards, and which is refused.
#include <optstate/schemas/adafactor.hpp>
#include <optstate/schemas/adam8bit.hpp>
#include <optstate/schemas/rowwiseadagrad.hpp>

#include "support/ranks.hpp"

namespace optstate::test {
namespace {

using schemas::adafactor::Adafactor;
using schemas::adam8bit::Adam8bit;
using schemas::rowwiseadagrad::RowWiseAdagrad;

// Its state is a function of the parameter's values, as a local step would leave it.
template <class S>
struct Summarizing : Optimizer<S> {
  using Optimizer<S>::Optimizer;
  void update(const at::Tensor& param, const typename S::Group& /*group*/,
              typename S::State& state) override {
    if constexpr (std::same_as<S, RowWiseAdagrad>) {
      state.sum.copy_(param.narrow(1, 0, 1));
    } else if constexpr (std::same_as<S, Adafactor>) {
      state.row_var.copy_(param.narrow(-1, 0, 1));
      state.col_var.copy_(param.narrow(-2, 0, 1));
    } else {
      state.state1.copy_(param.abs());
    }
  }
};

using Cut = std::function<Slice(int rank)>;

// Empty if the load gave what a step on the new shards gives; else the error.
template <class S>
std::string reshard_error(const Named& whole, int savers, const Cut& saved, int loaders,
                          const Cut& wanted) {
  using Local = Trainer<Summarizing<S>>;
  const TempDir dir;
  on_all_ranks(savers, [&](Ranks& ranks) {
    const Local local(local_params(whole, {saved(ranks.rank())}, ranks), 1, typename S::Group());
    save(dir / "run", local.handle, {.ranks = &ranks});
  });
  const Names thrown = on_ranks(loaders, [&](Ranks& ranks) {
    const Local expected(local_params(whole, {wanted(ranks.rank())}, ranks), 1,
                         typename S::Group());
    Local local(local_params(whole, {wanted(ranks.rank())}, ranks), 0, typename S::Group());
    load(dir / "run", local.handle, {.ranks = &ranks});
    if (frozen(local.handle) != frozen(expected.handle))
      throw std::logic_error("the state differs");
  });
  REQUIRE(thrown == Names(loaders, thrown.front()));
  return thrown.front();
}

Cut chunks(const Named& whole, int dim, int size) {
  return [&whole, dim, size](int rank) { return chunk_of(whole, "w", dim, rank, size); };
}

TEST_CASE("row-wise state follows rows, but not columns") {
  const Named whole = make_params({{"w", {9, 4}}});
  const auto grid = [](std::int64_t rows) {
    return [rows](int rank) { return Slice{"w", {rank / 2 * rows, rank % 2 * 2}, {rows, 2}}; };
  };
  CHECK(
      reshard_error<RowWiseAdagrad>(whole, 2, chunks(whole, 0, 2), 4, chunks(whole, 0, 4)).empty());
  CHECK(reshard_error<RowWiseAdagrad>(whole, 2, chunks(whole, 1, 2), 6, grid(3)).empty());
  CHECK(reshard_error<RowWiseAdagrad>(whole, 6, grid(3), 2, grid(9)).empty());
  CHECK_THAT(reshard_error<RowWiseAdagrad>(whole, 2, chunks(whole, 1, 2), 1, chunks(whole, 0, 1)),
             ContainsSubstring(
                 "sum stands for all of dimension 1 of [0:9, 0:2], and [0:9, 0:4] is wanted"));
}

TEST_CASE("factored moments reshard only along a dimension that both keep") {
  const Named matrix = make_params({{"w", {6, 4}}});
  CHECK(reshard_error<Adafactor>(matrix, 2, chunks(matrix, 0, 2), 2, chunks(matrix, 0, 2)).empty());
  CHECK_THAT(reshard_error<Adafactor>(matrix, 2, chunks(matrix, 0, 2), 3, chunks(matrix, 0, 3)),
             ContainsSubstring("col_var stands for all of dimension 0"));
  const Named experts = make_params({{"w", {6, 6, 6}}});
  CHECK(reshard_error<Adafactor>(experts, 2, chunks(experts, 0, 2), 3, chunks(experts, 0, 3))
            .empty());
}

TEST_CASE("quantised blocks load only with the shards that saved them") {
  const Named whole = make_params({{"w", {512, 256}}});
  CHECK(reshard_error<Adam8bit>(whole, 2, chunks(whole, 0, 2), 2, chunks(whole, 0, 2)).empty());
  const std::string error =
      reshard_error<Adam8bit>(whole, 2, chunks(whole, 0, 2), 4, chunks(whole, 0, 4));
  CHECK_THAT(error, ContainsSubstring("qmap1"));
  CHECK_THAT(error, ContainsSubstring("only with the shards that saved it"));
}

TEST_CASE("LBFGS loads only with the layout that saved it") {
  const TempDir dir;
  const Named whole = make_params({{"w", {4, 4}}});
  std::array<Value, 2> saved;
  const auto run = [&](Ranks& ranks, int dim, bool saving) {
    const Named params =
        local_params(whole, {chunk_of(whole, "w", dim, ranks.rank(), ranks.size())}, ranks);
    torch::optim::LBFGS lbfgs(tensors_of(params));
    Keyed optimizer = keyed(lbfgs, params);
    if (saving) {
      lbfgs.step([&] {
        lbfgs.zero_grad();
        const at::Tensor loss = params[0].second.pow(4).sum();
        loss.backward();
        return loss;
      });
      saved.at(ranks.rank()) = frozen(optimizer);
      return void(save(dir / "run", optimizer, {.ranks = &ranks}));
    }
    load(dir / "run", optimizer, {.ranks = &ranks});
    if (frozen(optimizer) != saved.at(ranks.rank())) throw std::logic_error("the state differs");
  };
  on_all_ranks(2, [&](Ranks& ranks) { run(ranks, 0, true); });
  on_all_ranks(2, [&](Ranks& ranks) { run(ranks, 0, false); });
  // Each rank has as many elements as before, so every shape would fit.
  CHECK_THAT(error_on_all_ranks(2, [&](Ranks& ranks) { run(ranks, 1, false); }),
             ContainsSubstring("w[0:2, 0:4]: is not held here"));
  CHECK_THAT(error_on_all_ranks(1, [&](Ranks& ranks) { run(ranks, 0, false); }),
             ContainsSubstring("differs between the 2 ranks that saved it"));
}

TEST_CASE("shards that have taken different numbers of steps are not merged") {
  const TempDir dir;
  const Named whole = make_params({{"w", {4}}});
  const int fewer = GENERATE(0, 1);
  on_all_ranks(2, [&](Ranks& ranks) {
    const Trainer local(local_params(whole, {chunk_of(whole, "w", 0, ranks.rank(), 2)}, ranks),
                        ranks.rank() == 0 ? fewer : 2);
    save(dir / "run", local.handle, {.ranks = &ranks});
  });
  Trainer merged(whole);
  CHECK_THAT(error_of([&] { load(dir / "run", merged.handle); }).what(),
             ContainsSubstring("differs between [0:2] and [2:4]"));
}

TEST_CASE("a tree shows each shard's box and global shape") {
  Ranks alone({}, 0, 1);
  const Trainer local(local_params(make_params({{"w", {9, 4}}}), {{"w", {3, 0}, {2, 4}}}, alone),
                      1);
  CHECK_THAT(format_tree(local.handle, alone),
             ContainsSubstring("w[3:5, 0:4] of [9, 4]:\n  step: 1\n  exp_avg: float32[2, 4]"));
  CHECK_THAT(error_of([&] { alone.declare(at::zeros({2, 4}), {{9, 4}, {8, 0}}); }).what(),
             ContainsSubstring("a box of [2, 4] at [8, 0] does not lie inside [9, 4]"));
}

}  // namespace
}  // namespace optstate::test
