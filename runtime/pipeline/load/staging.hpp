// What a load has found and prepared so far. Participants add to it, and load.cpp carries it out.
#pragma once

#include <deque>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include "device/damage.hpp"
#include "device/transfer.hpp"
#include "optstate/detail/adapter.hpp"
#include "optstate/report.hpp"
#include "pipeline/load/pairing.hpp"
#include "pipeline/load/rename_hint.hpp"
#include "pipeline/load/resizes.hpp"
#include "pipeline/run.hpp"
#include "pipeline/saved_devices.hpp"
#include "pipeline/saved_views.hpp"
#include "pipeline/whole/processes.hpp"
#include "state/failure.hpp"
#include "state/renaming.hpp"

namespace optstate::detail {

/// An entry that the load has planned.
struct Planned {
  /// What problems and the report call it; empty for a lone optimizer.
  std::string label;
  const Member* member;
  const Entry* saved;
  /// The call's, with those that were given for this entry.
  const LoadOptions* options;
  const ViewDetails* details;
  Map attributes{};
};

/// The options' rules, and then whatever takes a saved name past wrappers to the member's own.
Renamer renamer_for(const Member& member, const Run& run, const LoadOptions& options);

/// One load in progress.
class Load {
 public:
  Load(const LoadOptions& load_options, const Run& whole, const Expected& expected);

  /// It must outlive the load.
  void plan(Pairing& pairing);
  /// Runs a step for the entry. What it throws becomes a problem, and its remarks are heard.
  void on_behalf_of(const Planned& entry, const std::function<void()>& step);
  /// Applies the policies to what the entry has remarked so far.
  void hear_remarks();
  /// Throws an Error of all the problems so far, if there are any. The first also checks the
  /// options and finds a hint.
  void require_no_problems();
  void throw_problems();
  /// Throws Error, with the names of the tensors, if there is any damage.
  void require_intact(const std::vector<Damage>& damage) const;

  void add(Problem problem);
  void add(Problems problems);
  void note(const Problem& finding);
  /// For what the file does not hold, and differs: a problem, unless `allow_changes` lists it.
  void refuse_change(Problem change);
  /// It is a note too, and is given only if the load succeeds.
  void warn(const std::string& message);
  /// Runs `action`, and adds what it throws under `path`. Returns whether it succeeded.
  template <class Action>
  bool attempt(const Trail& trail, const Action& action) {
    try {
      action();
      return true;
    } catch (const Error& error) {
      add_under(trail, error);
      return false;
    }
  }
  std::size_t problem_count() const { return problems_.size(); }
  /// Whether tensors are to be placed: not in a dry run, and not once the load is sure to fail.
  bool wants_data() const { return !options.dry_run && problems_.empty(); }
  /// A name as the report gives it.
  std::string labelled(const std::string& name) const;
  void record_renames(const std::vector<LoadReport::Renamed>& changes);

  /// The entry whose step is under way.
  const Planned& current() const { return *current_; }
  /// For that entry's saved names.
  Renamer renamer() const { return renamer_for(*current_->member, run, options); }
  /// Whether an optimizer or a module of the checkpoint holds this very tensor, or its memory.
  bool is_held(const at::Tensor& tensor) { return held().contains(tensor.unsafeGetTensorImpl()); }
  bool is_memory_held(const at::Tensor& tensor) {
    return held().contains(tensor.storage().unsafeGetStorageImpl());
  }
  /// False if names were allowed to be missing, and all are.
  bool loads_any() const { return !report.loaded.empty() || report.missing.empty(); }
  /// Whether anything live changes before the commits.
  bool changes_early() const { return has_entries_to_apply || transfer.overwrites_any(); }

  /// Undefined unless wants_data(). A failure becomes a problem.
  at::Tensor place(const Value& source, const Target& target, const Trail& trail);
  /// Has the tensor's elements checked as they are read.
  void check_values(RuledTensor ruled);
  /// Where a tensor that follows no live one belongs.
  at::Device home_of(const Value& source) const;
  /// Reads and verifies the tensors that `walk` passes to its argument, at once, to their homes.
  void read_now(LoadMode mode,
                const std::function<void(const std::function<Value(const Value&)>&)>& walk);

  /// Those of the entry whose step is under way, or else the call's.
  LoadOptions options;
  Origin origin;
  const Run& run;
  std::deque<Planned> planned;
  /// Modules whose tensors were saved in another order.
  std::vector<const Member*> reordered;
  bool has_entries_to_apply = false;
  std::vector<std::pair<const Member*, std::string>> warnings;
  LoadReport report;
  std::string hint;
  /// Options that would let the load through, if nothing better explains its problems.
  std::set<std::string> cures;
  /// By entry. One is shown if its entry has a problem.
  Dict<std::string> schema_differences;
  std::vector<Commit> commits;
  std::set<std::string> known_options;  // To catch a misspelt policy.
  std::vector<NameMatch> name_matches;
  /// The source is a DCP checkpoint, where an integer key may have become text.
  bool keys_may_be_text = false;

  Resizes resizes;
  Homes homes;
  SavedViews views;
  Transfer transfer;
  /// Whether checksums covered all that read_now() read.
  bool early_reads_verified = true;

 private:
  void hear(Participant::Remarks remarks);
  Value dealt(List all_saved);
  void take_records(Entry& saved);
  void read_early(LoadMode mode, const std::function<void(Transfer&)>& place_all);
  at::Tensor view_or_base(const Value& source, const Target& target);
  void add_under(const Trail& trail, const Error& error);
  const std::set<const void*>& held();
  const std::string& label() const;

  std::optional<std::set<const void*>> held_;  // Tensors and storages.
  Problems problems_;
  const Planned* current_ = nullptr;
};

}  // namespace optstate::detail
