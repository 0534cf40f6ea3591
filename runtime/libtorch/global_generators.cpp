#include "libtorch/global_generators.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

#include "optstate/saver.hpp"

namespace optstate::detail {
namespace {

// Under the names that the Python package gives them.
Dict<at::Generator> default_generators(const std::vector<Participant*>& participants) {
  Dict<at::Generator> generators{{"torch", at::globalContext().defaultGenerator(at::kCPU)}};
  std::vector<at::Device> seen{at::kCPU, at::kMeta};
  const auto add_device_of = [&](const at::Tensor& tensor) {
    if (!tensor.defined() || std::ranges::count(seen, tensor.device()) > 0) return;
    seen.push_back(tensor.device());
    try {
      generators.insert(seen.back().str(), at::globalContext().defaultGenerator(seen.back()));
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): this backend has none.
    }
  };
  for (Participant* participant : participants) {
    const Description about = participant->glance();
    if (about.visit_params) about.visit_params(add_device_of);
    const NamedTensors parameters = about.parameters();
    for (const auto& [name, tensor] : parameters.items) add_device_of(tensor);
  }
  return generators;
}

// Whether it has given a number since it was seeded.
bool is_used(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  const at::mt19937_data_pod state = generator.get<at::CPUGeneratorImpl>()->engine().data();
  return state.left_ != 1 || state.next_ != 0;
}

}  // namespace

FrontEnd libtorch_front_end(const std::vector<Member>& members) {
  std::vector<Participant*> participants;
  for (const Member& member : members) participants.push_back(member.participant);
  const auto get = [participants] {
    Map states;
    for (const auto& [name, generator] : default_generators(participants)) {
      Map fields{{"state", Saver<at::Generator>::save(generator)}};
      if (generator.device().is_cpu()) fields.insert("is_used", is_used(generator));
      states.insert(name, std::move(fields));
    }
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
