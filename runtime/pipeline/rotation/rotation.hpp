// A directory of checkpoints by step. CheckpointDirectory states the contract.
#pragma once

#include <filesystem>
#include <mutex>
#include <optional>
#include <set>

#include "optstate/checkpoint_directory.hpp"
#include "optstate/save_handle.hpp"
#include "pipeline/rotation/step_files.hpp"
#include "pipeline/run.hpp"

namespace optstate::detail {

class Rotation {
 public:
  Rotation(const std::filesystem::path& directory, const DirectoryOptions& options);

  Resumed resume(Run run, LoadOptions options);
  void save(std::int64_t step, Run run, SaveOptions options, bool in_background);
  void wait();

  std::vector<std::int64_t> steps() const { return files_->list().complete; }
  std::map<std::int64_t, double> scores() const { return files_->scores(steps()); }
  std::filesystem::path path_of(std::int64_t step) const { return files_->place_of(step).path(); }

 private:
  struct Pending {
    SaveHandle handle;
    std::int64_t step;
    pid_t process;
  };

  /// Rank 0's, on every rank. Rank 0 runs `first` before it lists.
  Listing agreed_listing(const char* verb, const std::function<void()>& first = {}) const;
  Listing listing_to_resume() const;
  Resumed resume_step(std::int64_t step, Run& run, const LoadOptions& options);
  /// Nothing if a writer changed the directory meanwhile.
  std::optional<Resumed> resume_from(const Listing& listed, Run& run,
                                     const LoadOptions& options) const;
  void start_save(std::int64_t step, Run& run, SaveOptions options, bool in_background);
  void require_savable(std::int64_t step) const;
  void note_saved(std::int64_t step);
  /// Waits for the background save, and returns what it threw.
  std::exception_ptr finish_pending();

  DirectoryOptions options_;
  std::shared_ptr<StepFiles> files_;    // A background save shares it, and so keeps the lock.
  std::optional<std::int64_t> newest_;  // Not counting the damaged.
  bool went_back_ = false;  // To `newest_`, and the later ones have yet to be set aside.
  std::set<std::int64_t> damaged_;
  std::mutex mutex_;  // Several threads may wait().
  std::shared_ptr<Pending> pending_;
};

}  // namespace optstate::detail
