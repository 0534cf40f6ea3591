// A directory of checkpoints by step. CheckpointDirectory states the contract.
#pragma once

#include "optstate/save_handle.hpp"
#include "pipeline/rotation/keeper.hpp"
#include "pipeline/run.hpp"
#include "sharding/sharded_save.hpp"

namespace optstate::detail {

class Cadence;
class Tiers;

struct SaveTarget {
  std::filesystem::path path{};
  SaveHooks hooks{};
};

/// Why a resume passes over a step without loading it. A failed load may have the same code.
struct UnusableStep {
  Error error;
};

/// Collective. Gives the backend for several nodes, or null. `word` is new, and the same on all.
using Connect = std::function<std::shared_ptr<c10d::Backend>(const std::string& word)>;

class Rotation {
 public:
  Rotation(const std::filesystem::path& directory, const DirectoryOptions& options,
           const Connect& connect);
  Rotation(const Rotation&) = delete;
  Rotation& operator=(const Rotation&) = delete;
  ~Rotation();

  Resumed resume(Run run, LoadOptions options);
  /// The report of a save in the background is empty.
  SaveReport save(std::int64_t step, Run run, SaveOptions options, bool in_background);
  void remove(std::int64_t step);
  void wait();
  void close();
  /// For a process that is failing. The other ranks may be gone, so it waits for no durable copy.
  void abandon();
  bool due(std::int64_t step);
  bool is_preempted() const;
  SaveTotals totals() const;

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
  Resumed resume_newest(Run& run, const LoadOptions& options);
  Resumed resume_step(std::int64_t step, Run& run, const LoadOptions& options);
  /// These give rank 0 the `account` of what they load.
  LoadReport load_if_healthy(std::int64_t step, Run& run, const LoadOptions& options,
                             Account& account) const;
  /// Nothing if the tier lacks the step, or cannot load it because of `failure`.
  std::optional<LoadReport> load_local(std::int64_t step, Run& run, const LoadOptions& options,
                                       bool must_be_healthy, Account& account,
                                       std::optional<Error>& failure) const;
  /// Nothing if a writer changed the directory meanwhile.
  std::optional<Resumed> resume_from(const Listing& listed, Run& run, const LoadOptions& options,
                                     Account& account, bool& is_local) const;
  [[noreturn]] void refuse_all(const Resumed& resumed) const;
  void continue_from(const Generation& resumed, const Account& account, const Listing& listed,
                     const Run& run);

  SaveReport start_save(std::int64_t step, Run& run, SaveOptions options, bool in_background);
  void set_later_ones_aside();
  /// These two say where a save goes, and point its options there.
  SaveTarget durable_target(std::int64_t step, Run& run, SaveOptions& options, Generation& target,
                            const Ranks& alone);
  SaveTarget local_target(std::int64_t step, Run& run, SaveOptions& options);
  void require_savable(std::int64_t step) const;
  Generation target_for(std::int64_t step, const Run& run, const SaveOptions& options);
  void note_saved(const Generation& saved, const SaveReport& report);
  /// Waits for the background save, and returns what it threw.
  std::exception_ptr finish_pending();
  /// The steps of either tier, in rising order.
  std::set<std::int64_t> with_local_steps(const Listing& listed) const;

  // In lifetime.cpp.
  std::shared_ptr<void> pause_clock() const;
  void wait_for_copies();
  /// The threads of the tiers and the cadence do not exist in a forked child.
  bool is_inherited() const;
  void require_own_threads() const;

  DirectoryOptions options_;
  std::shared_ptr<Keeper> keeper_;       // A background save shares it, and so keeps the lock.
  std::optional<std::int64_t> newest_;   // Not counting those that a resume has passed over.
  mutable std::int64_t highest_ = -1;    // No later step has any file.
  std::optional<Generation> went_back_;  // The later ones have yet to be set aside.
  std::set<std::int64_t> passed_over_;
  mutable std::mutex mutex_;  // Several threads may wait().
  SaveTotals totals_;
  std::shared_ptr<Pending> pending_;

  std::shared_ptr<Tiers> tiers_;      // Null without `local`.
  std::shared_ptr<Cadence> cadence_;  // Null if nothing is ever due.
  pid_t process_;
  int unwinding_ = std::uncaught_exceptions();
  std::atomic<bool> is_closed_ = false;
  std::atomic<bool> has_copy_failed_ = false;  // As the caller has been told.
};

}  // namespace optstate::detail
