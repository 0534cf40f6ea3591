// The entry protocol. An entry describes itself and carries out the steps. The engine decides their
// order, the ranks and all policy. The Python package declares the same in _entries/protocol.py.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "formats/sharded/index.hpp"
#include "optstate/options.hpp"
#include "optstate/ranks.hpp"
#include "optstate/report.hpp"
#include "optstate/schema.hpp"
#include "state/document.hpp"

namespace optstate::detail {

class Load;

enum class Role : std::uint8_t {
  module,
  optimizer,
  /// Any other object that a load fills.
  state,
  /// Loaded last, since other entries' code may draw from it.
  generator,
  /// Tensors by name that follow from another entry, such as its gradients.
  implied,
  /// Values that are written as they are, and never loaded.
  tree,
};

struct Description {
  Role role = Role::state;
  /// An optimizer's parameters or a module's tensors, under each of their names.
  std::function<NamedTensors()> tensors = [] { return NamedTensors(); };
  /// A module's, as its named_parameters() gives them.
  std::function<NamedTensors()> parameters = [] { return NamedTensors(); };
  /// Shows an optimizer's parameters with no names, which is far cheaper. May be empty.
  std::function<void(const std::function<void(const at::Tensor&)>&)> visit_params{};
  /// An optimizer's, and the other kinds under which its state may have been saved.
  const Schema* schema = nullptr;
  std::vector<std::string> former_kinds{};
  /// An optimizer's parameters with their names, if any has none or a wrapper's segment in one.
  std::vector<std::pair<at::Tensor, std::vector<std::string>>> to_name{};
  bool has_wrapped_names = false;

  /// Whether it is no optimizer, and yet trains its `tensors` as one does.
  bool steps = false;
  /// The optimizer that it is, and those that it drives, as numbers that only this process knows.
  std::uintptr_t identity = 0;
  std::vector<std::uintptr_t> drives{};
  /// Whether a scheduler drives it, and whether that is loaded by position outside this run.
  bool is_driven = false;
  bool is_scheduled = false;

  struct Part {
    at::Tensor local;
    Shard shard;
    /// The object that stands for the larger tensor, and has its gradient.
    at::Tensor whole;
  };
  /// Those of its tensors that are parts of larger ones, by the local tensor.
  std::map<const void*, Part> shards{};
  /// The dimensions along which those are split or replicated.
  Mesh mesh{};
  /// Whether other processes hold the rest of it.
  bool is_partial = false;
  /// Whether other processes train copies of it.
  bool has_replicas = false;
  /// Whether each process has its own, as with a generator or a loader.
  bool is_per_process = false;
  /// Whether its state makes sense only as a whole, and a load must not capture it.
  bool is_opaque = false;
};

/// What an entry was given, and what it reports now that it has taken that.
struct Evidence {
  Value given;
  Value found;
  /// Load hooks are there to change the state, so what they change is no error.
  bool has_hooks = false;
};

/// Something live that is saved as one entry of a file. A save calls describe() and capture(). A
/// load calls describe(), plan(), apply(), confirm(), and then finish() or undo().
class Participant {
 public:
  virtual ~Participant() = default;

  /// Starts a save or a load. The result is valid until the next call.
  virtual Description describe() = 0;
  /// For one that takes no part in this load, or that could not describe itself: which tensors it
  /// holds and whether they are shards. It runs none of the object's own code.
  virtual Description glance() { return describe(); }
  /// For each of the description's `to_name`. Throws Error for one that is left with none.
  virtual Description take_names(const std::vector<std::vector<std::string>>& /*names*/) {
    return describe();
  }

  /// An optimizer gives a StateTable, and anything else a Value.
  virtual Entry capture(const SaveOptions& options) = 0;
  /// Each attribute that is no part of its state, as attributes.hpp describes.
  virtual Map attributes() { return {}; }
  /// Its tensors that change only in a step that first calls finish_overlapped_copies(). For a
  /// module they are its frozen parameters. An optimizer's state counts with its parameters.
  virtual std::vector<at::Tensor> hold_steady() { return {}; }

  /// Checks `saved` and tells `load` where each tensor should land. Changes nothing that is live.
  /// A change that cannot fail may go into `load.commits`, and then needs none of the steps below.
  virtual void plan(Entry& saved, Load& load) = 0;
  /// Takes the checked state, and the record of its attributes. It is called again if it has used a
  /// tensor that the load had yet to fill.
  virtual void apply(const Map& /*attributes*/) {}
  /// Never changes the object. Nothing means that the entry is sure of its state.
  virtual std::optional<Evidence> confirm() { return std::nullopt; }
  /// Also follows a failed apply(). Tensors that apply() wrote to have their old values again.
  virtual void undo() {}
  /// The load has succeeded. Runs the user's hooks.
  virtual void finish(const LoadReport& /*report*/) {}

  /// What it has had to say since the last call. An entry neither prints nor refuses these.
  struct Remarks {
    std::vector<std::string> notes{};
    std::vector<std::string> warnings{};
    /// Names that only the object has, and that only the file has.
    std::vector<std::string> missing{};
    std::vector<std::string> unexpected{};
    Problems problems{};
    /// What the run depends on, and the file does not hold, where that differs.
    Problems changes{};
  };
  virtual Remarks take_remarks() { return {}; }
};

struct Member {
  std::string name;
  /// Null if it has `parts`.
  Participant* participant;
  /// False for one that is not to be loaded, and only says which tensors it holds.
  bool loads = true;
  /// Applies the load options that were given for this entry alone. May be empty.
  std::function<void(LoadOptions&)> adjust{};
  /// Whether the engine has added it. A file need not have it, and a run need not load it.
  bool is_implicit = false;
  /// Filled by Run::begin().
  Description about{};
  /// Whether it is one of several modules, or of several optimizers, that a front end gives under
  /// one name. Run::begin() joins those into one member, as its `parts`.
  bool is_part = false;
  std::vector<Member> parts{};

  /// Its parts, or else itself.
  std::span<const Member> each() const { return parts.empty() ? std::span(this, 1) : parts; }
  /// Those that were given for this entry.
  LoadOptions own_options() const;
  /// How a sharded checkpoint divides it.
  Split split() const;
  bool answers_to(const std::string& kind) const;
};

}  // namespace optstate::detail
