#include "support/support.hpp"

namespace optstate::test {
namespace {

TEST_CASE("torch::save's archive of a module with children loads, alone or as an entry") {
  namespace nn = torch::nn;
  const auto build = [] {
    return nn::Sequential(nn::Linear(2, 3), nn::ReLU(), nn::BatchNorm1d(3), nn::Linear(3, 1));
  };
  const TempDir dir;
  nn::Sequential saved = build();
  saved->forward(at::randn({4, 2}));
  torch::serialize::OutputArchive archive;
  if (GENERATE(false, true)) {
    torch::serialize::OutputArchive inner;
    saved->save(inner);
    archive.write("model", inner);
  } else {
    saved->save(archive);
  }
  archive.save_to((dir / "net.pt").string());

  nn::Sequential live = build();
  CHECK(Checkpoint().add("model", *live).load(dir / "net.pt").loaded.size() == 9);
  CHECK(Value(live->parameters().back()) == Value(saved->parameters().back()));
  CHECK(Value(live->buffers().front()) == Value(saved->buffers().front()));
}

}  // namespace
}  // namespace optstate::test
