// A whole training run in one atomic file.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "optstate/combined.hpp"
#include "optstate/detail/walk.hpp"
#include "optstate/keyed.hpp"
#include "optstate/save_handle.hpp"
#include "optstate/saver.hpp"

namespace torch::jit {
struct Module;
}

namespace optstate {

namespace detail {
struct Member;
class Run;
using MemberSource = std::function<std::vector<Member>()>;
}  // namespace detail

/// The objects of a run, by name. It keeps references to them, and reads them anew on each save.
/// With an optimizer, it also saves the global generators, gradients that no step has used yet,
/// and parameters that no module holds. Not thread-safe.
class Checkpoint {
 public:
  /// `object` is one of these, and must outlive the checkpoint:
  /// - an optimizer that keyed() takes, whose names then come from the checkpoint's modules;
  /// - a Keyed or a Combined;
  /// - a module (`*model`): its parameters and buffers, which a load fills in place;
  /// - a torch::jit::Module: its parameters, buffers and other attributes, except `training`;
  /// - a number, enum, string, tensor or Value; an optional, array, vector, deque, pair, tuple or
  ///   map of such; or a plain struct of such, whose fields are matched by name;
  /// - a type with a Saver, such as at::Generator, std::mt19937 or a scheduler.
  ///
  /// Those `options` that differ from their defaults apply to this entry in every load. Throws
  /// Error if the name is empty or taken, or for an option that concerns a whole load.
  template <class T>
  Checkpoint& add(const std::string& name, T& object, const LoadOptions& options = {}) {
    set_options(name, options);
    static_assert(!std::is_const_v<T>, "optstate: a checkpoint must be able to load into this");
    if constexpr (std::same_as<T, Keyed> || std::same_as<T, Combined> ||
                  (std::derived_from<T, torch::optim::Optimizer> && !detail::HasSaver<T>)) {
      add_optimizer(name, object);
    } else if constexpr (std::same_as<T, torch::jit::Module> && !detail::HasSaver<T>) {
      add_script_module(name, object);
    } else if constexpr (detail::Module<T> && !detail::HasSaver<T>) {
      add_module(
          name, [&object] { return NamedTensors(object.named_parameters()); },
          [&object] { return NamedTensors(object.named_buffers()); });
    } else if constexpr (!std::is_const_v<T>) {
      add_value(
          name, [&object] { return detail::capture(object); },
          [&object](const Value& saved, detail::Stage& stage) {
            detail::stage(saved, object, stage);
          },
          std::same_as<T, at::Generator>);
    }
    return *this;
  }

  /// As optstate::save() and optstate::save_async().
  void save(const std::filesystem::path& path, const SaveOptions& options = {}) const;
  SaveHandle save_async(const std::filesystem::path& path, const SaveOptions& options = {}) const;

  /// As optstate::load(). It loads all entries, or none. `allow_missing` and `allow_unexpected`
  /// apply to whole entries as well as to the names inside them.
  LoadReport load(const std::filesystem::path& path, const LoadOptions& options = {});

  /// Loads one entry, and reads no tensor of the others.
  LoadReport load_entry(const std::filesystem::path& path, const std::string& name,
                        const LoadOptions& options = {});

  /// If false, saves leave the global generators out, and loads leave them alone.
  bool global_generators = true;

 private:
  friend struct detail::Access;

  detail::Run run() const;
  void set_options(const std::string& name, const LoadOptions& options);
  void add_source(const std::string& name, detail::MemberSource source);
  void add_optimizer(const std::string& name, torch::optim::Optimizer& optimizer);
  void add_optimizer(const std::string& name, Keyed& optimizer);
  void add_optimizer(const std::string& name, Combined& optimizers);
  void add_module(const std::string& name, std::function<NamedTensors()> parameters,
                  std::function<NamedTensors()> buffers);
  void add_script_module(const std::string& name, torch::jit::Module& module);
  void add_value(const std::string& name, std::function<Value()> capture,
                 std::function<void(const Value&, detail::Stage&)> stage, bool is_generator);

  Dict<detail::MemberSource> sources_;
  Dict<LoadOptions> options_;
  std::shared_ptr<std::string> run_id_ = std::make_shared<std::string>();
};

}  // namespace optstate
