// Keeps a directory's files and its record in step. With ranks, only rank 0's is used. Thread-safe.
#pragma once

#include "optstate/checkpoint_directory.hpp"
#include "pipeline/rotation/record.hpp"
#include "pipeline/rotation/step_files.hpp"

namespace optstate::detail {

/// What a save writes. One process writes shards where its step has them already.
enum class StepForm : std::uint8_t { file, folder, either };

class Keeper {
 public:
  Keeper(Location directory, const DirectoryOptions& options)
      : files(std::move(directory)), options_(options) {}

  /// A writer takes the directory over from the last one. A reader may call it again.
  void open();
  Accounts record() const;
  /// The record's, with the labels that the checkpoint itself has. A damaged header has none.
  Account account_of(const Generation& generation) const;

  /// Later saves belong to the run of this checkpoint, if the record knows it.
  void continue_from(const Generation& resumed, const Account& account);
  /// Returns the run that saves belong to. If there is none yet, it is `wanted` or a new one.
  std::string run_id(const std::string& wanted);
  /// Once: what a user should hear before this run's first save. Empty if there is nothing.
  std::string take_warning();

  /// What later saves may hold and still be healthy.
  NonFinite tolerated() const;
  void tolerate(NonFinite found);

  Branches branches() const;
  /// Gives the record a new next branch, and a current one if it has none.
  void renew_branches();
  /// If it is the next branch, it becomes the current one.
  void confirm_branch(const std::string& branch);

  /// Sets aside all later checkpoints.
  void go_back_to(const Generation& generation);
  /// For a step that may have a checkpoint: what the new one replaces, or else a free name.
  Generation target_for(std::int64_t step, StepForm form, NonFinite non_finite);
  void begin_save(const Generation& target);
  /// Call once it is durable. Removes what no longer has a reason to stay.
  void end_save(const Generation& target, const std::set<std::int64_t>& damaged);
  void remove(std::int64_t step);

  StepFiles files;

 private:
  void write() const { write_record(files.directory(), {record_, branches_}); }
  void set_branches(Branches branches);
  void settle(const Generation& saved);
  void settle_pending(const Listing& listed);
  bool is_own(const Generation& generation) const;

  DirectoryOptions options_;
  mutable std::recursive_mutex mutex_;
  Accounts record_;
  Branches branches_;
  std::string run_;
  std::optional<Generation> resumed_;
  std::optional<Generation> replaced_;  // By the save under way, which has another name.
  NonFinite tolerated_ = kMask;
  bool is_record_lost_ = false;
  std::optional<std::string> last_run_;  // Of the newest checkpoint at the start, if there was one.
};

}  // namespace optstate::detail
