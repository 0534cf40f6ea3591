#include "optstate/rehearse.hpp"

#include <ATen/CPUGeneratorImpl.h>

#include "pipeline/rehearsal.hpp"
#include "sharding/fingerprint.hpp"

namespace optstate::detail {
namespace {

class LibtorchRun final : public Rehearsed {
 public:
  explicit LibtorchRun(RehearsedRun run) : run_(std::move(run)) {}

  void step() override { run_.step(); }
  void with_run(const std::function<void(const Run&)>& action) override {
    action(Access::run(*run_.checkpoint));
  }
  Surroundings surroundings() override {
    const Value state = Saver<at::Generator>::save(at::detail::getDefaultCPUGenerator());
    return {{{"the default generator", fingerprints({state}, 1).front()}}};
  }

 private:
  RehearsedRun run_;
};

}  // namespace

void rehearse_runs(const std::function<RehearsedRun()>& build, int steps, const Ranks* ranks) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const at::Tensor at_first = Saver<at::Generator>::save(generator);
  rehearse_with(
      [&](bool rewind) {
        if (rewind) Saver<at::Generator>::load(generator, at_first)();
        return std::make_unique<LibtorchRun>(build());
      },
      steps, ranks);
}

}  // namespace optstate::detail
