// Samplers, data loaders, and other objects that save themselves through libtorch's archives.
#include "support/support.hpp"

namespace optstate::test {

namespace samplers = torch::data::samplers;

struct Cursor {
  int epoch = 0;
  samplers::RandomSampler sampler{10};
};

namespace {

struct Counting : torch::data::Dataset<Counting> {
  torch::data::Example<> get(std::size_t index) override {
    const at::Tensor number = at::full({1}, static_cast<float>(index));
    return {number, number.sin()};
  }
  std::optional<std::size_t> size() const override { return 22; }
};

// As docs/reference/cpp.md has it.
template <class Sampler>
struct RestOfEpoch : Sampler {
  explicit RestOfEpoch(const Sampler& sampler) : Sampler(sampler) {}
  void reset(std::optional<std::size_t> /*size*/ = {}) override {}
};

template <class Sampler>
struct LoaderRun {
  explicit LoaderRun(std::size_t worker_count) : workers(worker_count) {
    checkpoint.add("model", model).add("optimizer", adam).add("sampler", sampler).add("step", step);
  }

  // Returns the samples that it has seen.
  std::vector<float> run_until(int last, const std::function<void()>& after_step = [] {}) {
    std::vector<float> seen;
    while (step < last) {
      const auto loader = torch::data::make_data_loader(
          Counting().map(torch::data::transforms::Stack<>()), RestOfEpoch(sampler),
          torch::data::DataLoaderOptions(4).workers(workers));
      for (const auto& batch : *loader) {
        sampler.next(4);
        adam.zero_grad();
        torch::mse_loss(torch::dropout(model(batch.data), 0.2, true), batch.target).backward();
        adam.step();
        const float* const samples = batch.data.template const_data_ptr<float>();
        seen.insert(seen.end(), samples, samples + batch.data.numel());
        ++step;
        after_step();
        if (step == last) return seen;
      }
      if constexpr (requires { sampler.epoch(); }) sampler.set_epoch(sampler.epoch() + 1);
      sampler.reset();
    }
    return seen;
  }

  std::size_t workers;
  torch::nn::Linear model{1, 1};
  torch::optim::Adam adam{model->parameters()};
  Sampler sampler{22};
  int step = 0;
  Checkpoint checkpoint;
};

template <class Sampler>
void check_loader_resumes() {
  const TempDir dir;
  const std::size_t workers = GENERATE(0, 2);
  const int saved_at = GENERATE(14, 18);  // In the third epoch, and at its end.
  LoaderRun<Sampler> unbroken(workers);
  const std::vector<float> all = unbroken.run_until(27, [&] {
    if (unbroken.step == saved_at) unbroken.checkpoint.save(dir / "run");
  });
  REQUIRE(all.size() == 4 * 22 + 3 * 4);
  LoaderRun<Sampler> resumed(workers);
  resumed.run_until(GENERATE(0, 3));
  resumed.checkpoint.load(dir / "run");
  const std::ptrdiff_t done = saved_at / 6 * 22 + saved_at % 6 * 4;
  CHECK(resumed.run_until(27) == std::vector(all.begin() + done, all.end()));
  CHECK(resumed.model->weight.equal(unbroken.model->weight));
}

// Its archive has every kind of value, a module and an optimizer.
class Learner {
 public:
  void save(torch::serialize::OutputArchive& archive) const {
    torch::serialize::OutputArchive weights;
    torch::serialize::OutputArchive moments;
    net->save(weights);
    adam.save(moments);
    archive.write("net", weights);
    archive.write("adam", moments);
    archive.write("history", c10::IValue(history));
    archive.write("visits", c10::IValue(visits));
    if (best) archive.write("best", c10::IValue(*best));
  }

  void load(torch::serialize::InputArchive& archive) {
    torch::serialize::InputArchive inner;
    archive.read("net", inner);
    net->load(inner);
    archive.read("adam", inner);
    adam.load(inner);
    c10::IValue value;
    archive.read("history", value);
    history = value.toDoubleVector();
    if (history.size() > longest) throw std::runtime_error("the history is too long");
    archive.read("visits", value);
    visits = value.to<c10::Dict<std::string, std::int64_t>>();
    best = archive.try_read("best", value) ? std::optional(value.toDouble()) : std::nullopt;
  }

  double step() {
    adam.zero_grad();
    const at::Tensor loss = net->forward(at::ones({2})).square().sum();
    loss.backward();
    adam.step();
    visits.insert_or_assign("start", std::ssize(history));
    return *(best = history.emplace_back(loss.item<double>()));
  }

  torch::nn::Sequential net{torch::nn::Linear(2, 2), torch::nn::Tanh()};
  torch::optim::Adam adam{net->parameters(), 0.1};
  std::vector<double> history;
  c10::Dict<std::string, std::int64_t> visits;
  std::optional<double> best;
  std::size_t longest = 100;
};

TEST_CASE("a data loader with a random sampler resumes in a later epoch") {
  check_loader_resumes<samplers::RandomSampler>();
}

TEST_CASE("a data loader with a distributed sampler resumes in a later epoch") {
  check_loader_resumes<samplers::DistributedRandomSampler>();
}

TEST_CASE("libtorch's other samplers resume, also through a pointer to their base") {
  const TempDir dir;
  samplers::SequentialSampler sequential(10);
  samplers::DistributedSequentialSampler distributed(10, 2, 1);
  samplers::StreamSampler stream(5);
  sequential.next(3);
  distributed.next(3);
  stream.next(3);
  Checkpoint().add("a", sequential).add("b", distributed).add("c", stream).save(dir / "run");
  const std::unique_ptr<samplers::Sampler<>> base =
      std::make_unique<samplers::SequentialSampler>(10);
  distributed.reset();
  stream.reset();
  Checkpoint().add("a", base).add("b", distributed).add("c", stream).load(dir / "run");
  CHECK(base->next(2) == std::vector<std::size_t>{3, 4});
  CHECK(distributed.next(3) == std::vector<std::size_t>{8, 9});
  CHECK(stream.next(3)->size() == 2);
}

TEST_CASE("samplers in a vector or an optional load into those that are there") {
  const TempDir dir;
  std::vector<std::optional<samplers::SequentialSampler>> maybe = {samplers::SequentialSampler(9)};
  std::vector<samplers::SequentialSampler> all(2, samplers::SequentialSampler(9));
  auto checkpoint = Checkpoint().add("all", all).add("maybe", maybe);
  all[1].next(4);
  checkpoint.save(dir / "run");
  all[1].reset();
  checkpoint.load(dir / "run");
  CHECK(all[1].index() == 4);
  all.pop_back();
  maybe[0].reset();
  CHECK(error_of([&] { checkpoint.load(dir / "run"); }).problems().size() == 2);
}

TEST_CASE("a sampler of another kind, or for another number of samples, is refused") {
  const TempDir dir;
  Cursor saved;
  Checkpoint().add("cursor", saved).add("sampler", saved.sampler).save(dir / "run");
  Cursor larger{.sampler = samplers::RandomSampler(12)};
  samplers::SequentialSampler sequential(10);
  auto checkpoint = Checkpoint().add("cursor", larger).add("sampler", sequential);
  CHECK(lines_of(error_of([&] { checkpoint.load(dir / "run"); })) ==
        Names{"cursor: sampler: was saved for 10 samples, expected 12",
              "sampler: indices: in the file, but not in the struct"});
  checkpoint.load_entry(dir / "run", "cursor", {.allow_changes = {"cursor/sampler"}});
  CHECK(larger.sampler.next(20) == saved.sampler.next(20));
}

TEST_CASE("a sampler that was built for another rank or dataset is refused") {
  const TempDir dir;
  const auto refusal = [&](auto saved, auto live, const LoadOptions& options = {}) {
    saved.next(4);
    Checkpoint().add("s", saved).save(dir / "run");
    return lines_of(error_of([&] { Checkpoint().add("s", live).load(dir / "run", options); }));
  };
  using Shuffled = samplers::DistributedRandomSampler;
  using InOrder = samplers::DistributedSequentialSampler;
  const LoadOptions allowed{.allow_changes = {"s"}};
  CHECK(
      refusal(Shuffled(20, 2, 0), Shuffled(20, 2, 1), allowed) ==
      Names{"s: was saved for rank 0 of 2 over 20 samples, expected rank 1 of 2 over 20 samples"});
  CHECK(refusal(InOrder(20, 2, 1), RestOfEpoch(InOrder(9, 3, 1))) ==
        Names{"s: was saved for rank 1 of 2 over 20 samples, expected rank 1 of 3 over 9 samples"});
  CHECK(refusal(samplers::StreamSampler(9), samplers::StreamSampler(3), allowed) ==
        Names{"s: was saved for 9 samples, expected 3"});
  samplers::SequentialSampler longer(12);
  CHECK(refusal(samplers::SequentialSampler(9), longer) ==
        Names{"s: was saved for 9 samples, expected 12"});
  Checkpoint().add("s", longer).load(dir / "run", allowed);
  CHECK(longer.next(20)->size() == 8);
}

TEST_CASE("any type with save and load for archives resumes") {
  const TempDir dir;
  const std::string file = GENERATE("run", "run.pt", "run.safetensors");
  Learner source;
  for (int i = GENERATE(0, 3); i > 0; --i) source.step();
  Checkpoint().add("learner", source).save(dir / file);
  Learner target;
  if (!source.history.empty() && GENERATE(false, true)) target.step();
  Checkpoint().add("learner", target).load(dir / file);
  CHECK(target.best == source.best);
  CHECK(target.visits.size() == source.visits.size());
  for (int i = 0; i < 3; ++i) CHECK(target.step() == source.step());
  CHECK(target.history == source.history);
}

TEST_CASE("a load() that throws leaves its object and all other entries as they were") {
  const TempDir dir;
  Learner source;
  Cursor saved{.epoch = 4};
  for (int i = 0; i < 3; ++i) source.step();
  Checkpoint().add("cursor", saved).add("learner", source).save(dir / "run");
  Learner target;
  target.step();
  target.longest = 2;
  Cursor live;
  auto checkpoint = Checkpoint().add("cursor", live).add("learner", target);
  checkpoint.save(dir / "before");
  checkpoint.load(dir / "run", {.dry_run = true});
  CHECK(lines_of(error_of([&] { checkpoint.load(dir / "run"); })) ==
        Names{"learner: the history is too long"});
  checkpoint.save(dir / "after");
  CHECK(read(dir / "after") == read(dir / "before"));
}

}  // namespace
}  // namespace optstate::test
