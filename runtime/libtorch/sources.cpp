#include "optstate/detail/sources.hpp"

#include "formats/torch/module_archive.hpp"
#include "libtorch/keyed_optimizer.hpp"
#include "libtorch/script_module.hpp"
#include "libtorch/value_entry.hpp"
#include "pipeline/entries/module.hpp"

namespace optstate::detail {
namespace {

class LibtorchModule final : public ModuleParticipant {
 public:
  explicit LibtorchModule(const ModuleEntry& entry)
      : ModuleParticipant(entry.parameters, entry.buffers), submodules_(entry.submodules) {}

  Entry capture(const SaveOptions& options) override {
    Entry entry = ModuleParticipant::capture(options);
    record_bare_submodules(std::get<Value>(entry).as<Map>(), submodules_());
    return entry;
  }

 private:
  std::function<std::vector<std::string>()> submodules_;
};

MemberSource owning(const std::string& name, std::shared_ptr<Participant> participant,
                    const std::function<void()>& check) {
  return [name, check, kept = std::move(participant)] {
    check();
    return std::vector<Member>{{name, kept.get()}};
  };
}

// An optimizer's steps are watched from the moment that it is added.
MemberSource started(MemberSource source) {
  source();
  return source;
}

std::vector<Member> watched(const std::string& name, const Keyed& optimizer) {
  KeyedOptimizer& implementation = Access::implementation(optimizer);
  implementation.watch_steps();
  return {{name, &implementation}};
}

}  // namespace

void throw_destroyed() {
  fail(Code::usage,
       "was destroyed after it was added; to follow an object that is replaced, add "
       "its holder or smart pointer");
}

void throw_empty_pointer() {
  fail(Code::usage, "is an empty holder or pointer, as one is that was moved from");
}

MemberSource module_source(const std::string& name, const ModuleEntry& entry) {
  return owning(name, std::make_shared<LibtorchModule>(entry), entry.check);
}

MemberSource script_source(const std::string& name, const Reach<torch::jit::Module>& reach) {
  return owning(name, script_participant(reach), reach);
}

MemberSource value_source(const std::string& name, const ValueEntry& entry) {
  return owning(name, value_participant(entry), entry.check);
}

MemberSource optimizer_source(const std::string& name,
                              const Reach<torch::optim::Optimizer>& reach) {
  struct Current {
    const void* address = nullptr;
    LifeWatch life;
    std::optional<Keyed> handle;
  };
  return started([name, reach, current = std::make_shared<Current>()] {
    torch::optim::Optimizer& optimizer = reach();
    if (&optimizer != current->address || current->life.has_ended()) {
      *current = {&optimizer, watch_optimizer(optimizer), keyed(optimizer, {})};
      Access::implementation(*current->handle).leave_names_to_modules();
    }
    return watched(name, *current->handle);
  });
}

MemberSource keyed_source(const std::string& name, const Reach<Keyed>& reach) {
  return started([name, reach] { return watched(name, reach()); });
}

MemberSource keyed_source(const std::string& name, const Reach<Combined>& reach) {
  return started([name, reach, had_parts = !reach().parts().empty()] {
    if (had_parts && reach().parts().empty()) fail(Code::usage, "the optimizers were moved from");
    for (const auto& part : reach().parts()) Access::implementation(part.second).watch_steps();
    return members_of(reach(), name);
  });
}

MemberSource parts_source(const std::function<std::size_t()>& count,
                          const std::function<MemberSource(std::size_t)>& source_of_part) {
  const auto sources = std::make_shared<std::vector<MemberSource>>();
  const auto add_new_parts = [=] {
    while (sources->size() < count()) sources->push_back(source_of_part(sources->size()));
  };
  add_new_parts();
  return [=] {
    if (count() == 0) fail(Code::usage, "is an empty list, as one is that was moved from");
    add_new_parts();
    std::vector<Member> members;
    for (std::size_t i = 0; i < count(); ++i)
      members.emplace_back((*sources)[i]().front()).is_part = true;
    return members;
  };
}

}  // namespace optstate::detail
