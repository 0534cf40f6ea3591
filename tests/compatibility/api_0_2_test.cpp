// Uses what release 0.2 added to the C++ API. Add to it, and change nothing.
#include "support/support.hpp"

namespace optstate::test {
namespace {

TEST_CASE("a program that reads schemas at run time keeps working") {
  const SchemaOptions options{
      .kind = "adamw",
      .include_directories = {},
      .migrate = [](StateDict&) {},
      .predicate = [](const at::Tensor&, const Map&, const Map&) -> std::optional<std::string> {
        return std::nullopt;
      }};
  const Schema schema = load_schema(OPTSTATE_SCHEMA_DIR "/optimizers/adamw.fbs", options);
  CHECK(schema.kind() == schema_of("adamw").kind());
}

TEST_CASE("a program whose parameters change keeps working") {
  const TempDir dir;
  Trainer<> trainer(make_params({{"h.0.w", {2, 3}}}), 1);
  const at::Tensor moment = trainer.state("h.0.w", "exp_avg").clone();
  SaveHandle pending =
      save_async(dir / "a.pt", trainer.handle,
                 {.format = FileFormat::torch, .allow_replica_drift = false, .overlap = true});
  pending.wait();
  const at::Tensor next = at::zeros({3, 3}).requires_grad_();
  trainer.handle.replace("h.0.w", next, torch::tensor({1, 0, -1}), 0);
  trainer.handle.rekey({{"h.0.base.w", next}}, std::nullopt);
  CHECK(Value(trainer.state("h.0.base.w", "exp_avg")[0]) == Value(moment[1]));
  load(dir / "a.pt", trainer.handle,
       {.renames = {Rename::pattern("h.*", "h.*.base")},
        .shape_policies = {{"h.0.base.w", OptionPolicy::keep_live}},
        .default_shape_policy = OptionPolicy::require_equal});
  CHECK(Value(trainer.state("h.0.base.w", "exp_avg").narrow(0, 0, 2)) == Value(moment));
}

TEST_CASE("a program that rehearses keeps working") {
  struct Rehearsal {
    Rehearsal() { checkpoint.add("optimizer", trainer.handle); }
    void step() { train(trainer.optimizer, trainer.params, 0, 1); }

    Trainer<> trainer;
    Checkpoint checkpoint;
  };
  // It leaves out the weights.
  CHECK(error_of([] { rehearse([] { return Rehearsal(); }, 2); }).code() == Code::diverged);
}

// Overrides every function that a user may.
class Release02Storage : public Storage {
 public:
  std::shared_ptr<Source> open(const std::string& name) override {
    struct OwnSource : Source {
      std::uint64_t size() const override { return inner->size(); }
      void read(std::uint64_t offset, std::span<std::byte> out) const override {
        inner->read(offset, out);
      }
      std::shared_ptr<Source> inner;
    };
    auto source = std::make_shared<OwnSource>();
    source->inner = inner_->open(name);
    return source->inner ? source : nullptr;
  }
  std::unique_ptr<Sink> create(const std::string& name, std::uint64_t size) override {
    struct OwnSink : Sink {
      std::uint64_t part_size() const override { return inner->part_size(); }
      bool is_sequential() const override { return true; }
      void write(std::uint64_t offset, std::span<const std::byte> part) override {
        inner->write(offset, part);
      }
      void publish() override { inner->publish(); }
      std::unique_ptr<Sink> inner;
    };
    auto sink = std::make_unique<OwnSink>();
    sink->inner = inner_->create(name, size);
    return sink;
  }
  std::vector<std::string> list(const std::string& directory) override {
    return inner_->list(directory);
  }
  void remove(const std::string& name) override { inner_->remove(name); }
  std::shared_ptr<void> lock(const std::string& directory) override {
    return Storage::lock(directory);
  }

 private:
  std::shared_ptr<Storage> inner_ = memory_storage();
};

TEST_CASE("a program with a storage of its own keeps working") {
  Release02Storage storage;
  check_storage(storage, "check");
  write("a", Map{{"step", 3}},
        WriteOptions{
            .max_threads = 1, .progress = {}, .format = FileFormat::optstate, .storage = &storage});
  CHECK(read("a", ReadOptions{.mode = LoadMode::direct,
                              .verify_payload = true,
                              .key = "step",
                              .max_threads = 1,
                              .progress = {},
                              .storage = &storage}) == 3);
  std::int64_t step = 0;
  Checkpoint checkpoint;
  checkpoint.add("step", step).load("a", {.storage = &storage});
  CheckpointDirectory directory("runs", {.keep_best = 1, .storage = &storage});
  directory.save(step, checkpoint, {.score = 0.5});
  CHECK(directory.scores().at(3) == 0.5);
  CHECK(directory.resume(checkpoint, {.step = 3}).step == 3);
  CHECK(local_storage().open(OPTSTATE_SCHEMA_DIR "/optstate.fbs")->size() > 0);
}

}  // namespace
}  // namespace optstate::test
