// Several modules as one entry, and a module as the archive that torch::load reads.
#include "support/support.hpp"

namespace optstate::test {
namespace {

namespace nn = torch::nn;

nn::Sequential stage_of(const Names& layers) {
  nn::Sequential stage;
  for (const std::string& name : layers) stage->push_back(std::string(name), nn::Linear(2, 2));
  return stage;
}

nn::Sequential served_model() {
  nn::Sequential model(nn::Linear(nn::LinearOptions(3, 4).bias(false)), nn::ReLU(),
                       nn::BatchNorm1d(4), nn::Functional(torch::tanh));
  model->push_back("a \"name\"\\\nclass é", nn::Linear(4, 4));
  model->push_back("last", nn::Dropout());
  return model;
}

TEST_CASE("a vector of modules or of optimizers is one entry, however its layers are divided") {
  const TempDir dir;
  std::vector stages = {stage_of({"a", "b"}), stage_of({"c"})};
  std::vector<std::unique_ptr<torch::optim::Adam>> adams;
  stages[1]->forward(stages[0]->forward(at::ones({2}))).sum().backward();
  for (const nn::Sequential& stage : stages)
    adams.emplace_back(std::make_unique<torch::optim::Adam>(stage->parameters()))->step();
  Checkpoint().add("model", stages).add("adam", adams).save(dir / "run");

  nn::Sequential whole = stage_of({"a", "b", "c"});
  torch::optim::Adam other(whole->parameters());
  Checkpoint().add("model", whole).add("adam", other).load(dir / "run");
  CHECK(whole->forward(at::ones({2})).equal(stages[1]->forward(stages[0]->forward(at::ones({2})))));
  CHECK(other.state().size() == 6);

  const std::vector<std::shared_ptr<nn::Module>> parts = {stage_of({"c", "a"}).ptr(),
                                                          stage_of({"b"}).ptr()};
  Checkpoint().add("model", parts).load_entry(dir / "run", "model");
  CHECK(parts[1]->named_parameters()["b.weight"].equal(whole->named_parameters()["b.weight"]));
}

TEST_CASE("modules that give one name to two tensors are no parts of one whole") {
  const TempDir dir;
  auto checkpoint = Checkpoint().add("nets", std::vector{nn::Linear(2, 2), nn::Linear(2, 2)});
  const Error error = error_of([&] { checkpoint.save(dir / "run"); });
  CHECK(error.code() == Code::ambiguous);
  CHECK_THAT(error.what(), ContainsSubstring("weight"));
  CHECK(dir.files().empty());
}

TEST_CASE("torch::load reads a module that was written in libtorch's format") {
  const TempDir dir;
  const bool by_libtorch = GENERATE(true, false);
  nn::Sequential model = served_model();
  model->forward(at::randn({8, 3}));
  model->eval();
  SECTION("from the module") {
    Checkpoint().add("model", model).save(dir / "model.pt", {.format = FileFormat::libtorch});
  }
  SECTION("from a run's file") {
    const std::filesystem::path run = dir / GENERATE("run", "run.pt", "run.safetensors");
    torch::optim::Adam adam(model->parameters());
    auto checkpoint = Checkpoint().add("model", model).add("adam", adam);
    checkpoint.save(run);
    CHECK_THAT(
        error_of([&] { checkpoint.save(dir / "all", {.format = FileFormat::libtorch}); }).what(),
        ContainsSubstring("holds the tensors of one module"));
    write(dir / "model.pt", read(run, {.key = "model"}), {.format = FileFormat::libtorch});
  }
  nn::Sequential served = served_model();
  if (by_libtorch) {
    torch::load(served, (dir / "model.pt").string());
  } else {
    Checkpoint().add("model", served).load(dir / "model.pt");
  }
  served->eval();
  const at::Tensor input = at::randn({5, 3});
  CHECK(served->forward(input).equal(model->forward(input)));
}

}  // namespace
}  // namespace optstate::test
