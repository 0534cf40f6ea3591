// A whole training run in one atomic file.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "optstate/combined.hpp"
#include "optstate/detail/sources.hpp"
#include "optstate/keyed.hpp"
#include "optstate/save_handle.hpp"
#include "optstate/saver.hpp"

namespace optstate {

namespace detail {
class KeptPlan;
class Run;
}  // namespace detail

/// The objects of a run, by name. It keeps references to them, and reads them anew on each save.
/// With an optimizer, it also saves the global generators, gradients that no step has used yet,
/// and parameters that no module holds. Not thread-safe.
class Checkpoint {
 public:
  Checkpoint() = default;
  /// In a copied or moved struct, it would still refer to the old struct's members.
  Checkpoint(const Checkpoint&) = delete;  // Keep it, or the struct around it, in a unique_ptr.
  Checkpoint& operator=(const Checkpoint&) = delete;

  /// `object` is one of these, and must outlive the checkpoint:
  /// - an optimizer that keyed() takes, whose names then come from the checkpoint's modules;
  /// - a Keyed or a Combined;
  /// - a module: its parameters and buffers, which a load fills in place;
  /// - a vector of modules or of optimizers, which are the parts of one whole, merged by name;
  /// - a torch::jit::Module: its parameters, buffers and other attributes, except `training`;
  /// - a number, enum, string, tensor or Value; an optional, array, vector, deque, pair, tuple, set
  ///   or map of such; or a plain struct of such, whose fields are matched by name;
  /// - a type with a Saver, such as at::Generator, std::mt19937, a duration or a scheduler;
  /// - a type with `save` and `load` for libtorch's archives, such as a sampler;
  /// - a module holder or a smart pointer to any of these. Each call uses what it then points to.
  ///
  /// The checkpoint takes over a temporary holder, smart pointer, vector of parts or Keyed. A
  /// call throws Error for an entry that it can tell is gone, as docs/reference/cpp.md lists.
  ///
  /// Those `options` that differ from their defaults apply to this entry in every load. Throws
  /// Error if the name is empty or taken, or for an option that concerns a whole load.
  template <class T>
  Checkpoint& add(const std::string& name, T&& object, const LoadOptions& options = {}) & {
    set_options(name, options);
    if constexpr (std::is_lvalue_reference_v<T>) {
      add_source(name, detail::source_of(name, detail::borrowed(object)));
    } else {
      static_assert(detail::ModuleHolder<T> || detail::SmartPointer<T> || detail::PartsOfWhole<T> ||
                        std::same_as<T, Keyed> || std::same_as<T, Combined>,
                    "optstate: a checkpoint refers to its entries, so this must be a variable");
      add_source(name, detail::source_of(name, detail::owned(std::forward<T>(object))));
    }
    return *this;
  }

  /// For `auto checkpoint = Checkpoint().add(...).add(...)`.
  template <class T>
  Checkpoint add(const std::string& name, T&& object, const LoadOptions& options = {}) && {
    return Checkpoint(&add(name, std::forward<T>(object), options));
  }

  /// As optstate::save() and optstate::save_async().
  SaveReport save(const std::filesystem::path& path, const SaveOptions& options = {}) const;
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

  /// Takes over a temporary's entries.
  explicit Checkpoint(Checkpoint* temporary);

  detail::Run run() const;
  void set_options(const std::string& name, const LoadOptions& options);
  void add_source(const std::string& name, detail::MemberSource source);

  Dict<detail::MemberSource> sources_;
  Dict<LoadOptions> options_;
  std::shared_ptr<std::string> run_id_ = std::make_shared<std::string>();
  std::shared_ptr<detail::KeptPlan> kept_plan_;
};

}  // namespace optstate
