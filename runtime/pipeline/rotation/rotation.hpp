// A directory of checkpoints by step. CheckpointDirectory states the contract.
#pragma once

#include "optstate/save_handle.hpp"
#include "pipeline/rotation/keeper.hpp"
#include "pipeline/run.hpp"

namespace optstate::detail {

class Rotation {
 public:
  Rotation(const std::filesystem::path& directory, const DirectoryOptions& options);

  Resumed resume(Run run, LoadOptions options);
  void save(std::int64_t step, Run run, SaveOptions options, bool in_background);
  void remove(std::int64_t step);
  void wait();

  std::vector<std::int64_t> steps() const { return files().list().complete; }
  std::map<std::int64_t, double> scores() const;
  std::filesystem::path path_of(std::int64_t step) const { return files().place_of(step).path(); }

 private:
  struct Pending {
    SaveHandle handle;
    Generation target;
    pid_t process;
  };

  StepFiles& files() const { return keeper_->files; }
  /// Rank 0's, on every rank. Rank 0 runs `first` before it lists.
  Listing agreed_listing(const char* verb, const std::function<void()>& first = {}) const;
  /// Its failure is thrown on every rank.
  void on_first_rank(const char* verb, const std::function<void()>& action) const;
  /// Gives the call the directory's ranks and storage.
  const Ranks* begin(Run& run, const Ranks* ranks, Storage*& storage) const;

  // In resume.cpp.
  std::string resuming() const { return "cannot resume from " + files().directory().text(); }
  Listing listing_to_resume() const;
  Resumed resume_step(std::int64_t step, Run& run, const LoadOptions& options);
  /// These give rank 0 the `account` of what they load.
  LoadReport load_if_healthy(std::int64_t step, Run& run, const LoadOptions& options,
                             Account& account) const;
  /// Nothing if a writer changed the directory meanwhile.
  std::optional<Resumed> resume_from(const Listing& listed, Run& run, const LoadOptions& options,
                                     Account& account) const;
  void continue_from(const Generation& resumed, const Account& account, const Run& run);

  void start_save(std::int64_t step, Run& run, SaveOptions options, bool in_background);
  void require_savable(std::int64_t step) const;
  Generation target_for(std::int64_t step, const Run& run, const SaveOptions& options);
  void note_saved(const Generation& saved);
  /// Waits for the background save, and returns what it threw.
  std::exception_ptr finish_pending();

  DirectoryOptions options_;
  std::shared_ptr<Keeper> keeper_;       // A background save shares it, and so keeps the lock.
  std::optional<std::int64_t> newest_;   // Not counting those that a resume has passed over.
  mutable std::int64_t highest_ = -1;    // No later step has any file.
  std::optional<Generation> went_back_;  // The later ones have yet to be set aside.
  std::set<std::int64_t> passed_over_;
  std::mutex mutex_;  // Several threads may wait().
  std::shared_ptr<Pending> pending_;
};

}  // namespace optstate::detail
