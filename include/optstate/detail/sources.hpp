// Turns an object that was added to a Checkpoint into the engine's members.
#pragma once

#include <functional>
#include <iterator>
#include <string>
#include <vector>

#include "optstate/combined.hpp"
#include "optstate/detail/reach.hpp"
#include "optstate/detail/walk.hpp"

namespace torch::jit {
struct Module;
}

namespace optstate::detail {

struct Member;
/// Each save or load asks anew. Throws Error if the object is known to be gone.
using MemberSource = std::function<std::vector<Member>()>;

struct ModuleEntry {
  std::function<void()> check;
  std::function<NamedTensors()> parameters;
  std::function<NamedTensors()> buffers;
  std::function<std::vector<std::string>()> submodules;
};

struct ValueEntry {
  std::function<void()> check;
  std::function<Value()> capture;
  std::function<void(const Value&, const Stage&)> stage;
  bool is_generator;
  bool is_sampler;
};

MemberSource module_source(const std::string& name, const ModuleEntry& entry);
MemberSource script_source(const std::string& name, const Reach<torch::jit::Module>& reach);
MemberSource value_source(const std::string& name, const ValueEntry& entry);
MemberSource optimizer_source(const std::string& name, const Reach<torch::optim::Optimizer>& reach);
MemberSource keyed_source(const std::string& name, const Reach<Keyed>& reach);
MemberSource keyed_source(const std::string& name, const Reach<Combined>& reach);
MemberSource parts_source(const std::function<std::size_t()>& count,
                          const std::function<MemberSource(std::size_t)>& source_of_part);

template <class T>
concept PartOfWhole = !HasSaver<T> && (Module<T> || std::derived_from<T, torch::optim::Optimizer> ||
                                       std::same_as<T, Keyed>);

template <class T>
concept PartsOfWhole =
    Sequence<std::remove_const_t<T>> && PartOfWhole<Pointee<typename T::value_type>>;

template <Module T>
std::vector<std::string> submodules_of(T& module) {
  if constexpr (requires { module.named_modules("", false).keys(); }) {
    return module.named_modules("", /*include_self=*/false).keys();
  } else {
    return {};
  }
}

template <class T>
MemberSource source_of(const std::string& name, const Reach<T>& reach) {
  constexpr bool kHasSaver = HasSaver<T>;
  if constexpr (!kHasSaver && (ModuleHolder<T> || SmartPointer<T>)) {
    return source_of<Pointee<T>>(name, [reach]() -> auto& { return pointee(reach()); });
  } else if constexpr (!kHasSaver && PartsOfWhole<T>) {
    using Item = std::remove_reference_t<decltype(*reach().begin())>;
    return parts_source([reach] { return reach().size(); },
                        [name, reach](std::size_t i) {
                          return source_of<Item>(name, [reach, i]() -> Item& {
                            return *std::next(reach().begin(), i);
                          });
                        });
  } else if constexpr (std::is_const_v<T>) {
    static_assert(!std::is_const_v<T>,
                  "optstate: a checkpoint must be able to load into this, so it cannot be const");
    return {};
  } else if constexpr (std::same_as<T, Keyed> || std::same_as<T, Combined>) {
    return keyed_source(name, reach);
  } else if constexpr (!kHasSaver && std::derived_from<T, torch::optim::Optimizer>) {
    return optimizer_source(name, reach);
  } else if constexpr (!kHasSaver && std::same_as<T, torch::jit::Module>) {
    return script_source(name, reach);
  } else if constexpr (!kHasSaver && Module<T>) {
    return module_source(
        name, {.check = reach,
               .parameters = [reach] { return NamedTensors(reach().named_parameters()); },
               .buffers = [reach] { return NamedTensors(reach().named_buffers()); },
               .submodules = [reach] { return submodules_of(reach()); }});
  } else {
    return value_source(name, {.check = reach,
                               .capture = [reach] { return capture(reach()); },
                               .stage = [reach](const Value& saved,
                                                const Stage& here) { stage(saved, reach(), here); },
                               .is_generator = std::same_as<T, at::Generator>,
                               .is_sampler = Sampler<T>});
  }
}

}  // namespace optstate::detail
