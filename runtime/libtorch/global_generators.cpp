#include "libtorch/global_generators.hpp"

#include <ATen/Context.h>

#include "optstate/saver.hpp"

namespace optstate::detail {
namespace {

// Under the names that the Python package gives them.
Dict<at::Generator> default_generators(const std::vector<Participant*>& participants) {
  Dict<at::Generator> generators{{"torch", at::globalContext().defaultGenerator(at::kCPU)}};
  std::vector<at::Device> seen{at::kCPU, at::kMeta};
  for (Participant* participant : participants) {
    const NamedTensors parameters = participant->glance().parameters();
    for (const auto& [name, tensor] : parameters.items) {
      if (!tensor.defined() || std::ranges::count(seen, tensor.device()) > 0) continue;
      seen.push_back(tensor.device());
      try {
        generators.insert(seen.back().str(), at::globalContext().defaultGenerator(seen.back()));
      } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): this backend has none.
      }
    }
  }
  return generators;
}

}  // namespace

FrontEnd libtorch_front_end(const std::vector<Member>& members) {
  std::vector<Participant*> participants;
  for (const Member& member : members) participants.push_back(member.participant);
  const auto get = [participants] {
    Map states;
    for (const auto& [name, generator] : default_generators(participants))
      states.insert(name, Map{{"state", Saver<at::Generator>::save(generator)}});
    return states;
  };
  const auto set = [participants](const Map& states) {
    for (auto& [name, generator] : default_generators(participants)) {
      if (const Value* const state = states.find(name))
        Saver<at::Generator>::load(generator, state->as<Map>().at("state").as<at::Tensor>())();
    }
  };
  return {.get_generators = get, .set_generators = set};
}

}  // namespace optstate::detail
