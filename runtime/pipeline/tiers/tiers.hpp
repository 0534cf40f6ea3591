// A directory's local tier: saves to the nodes, their replicas, and their way to the durable path.
#pragma once

#include "pipeline/run.hpp"
#include "pipeline/tiers/copier.hpp"
#include "sharding/sharded_save.hpp"

namespace optstate::detail {

/// Its calls are collective, and one at a time. A background save shares it.
class Tiers : public std::enable_shared_from_this<Tiers> {
 public:
  /// The keeper is open.
  Tiers(std::shared_ptr<Keeper> keeper, const DirectoryOptions& options, const Connect& connect);

  /// The steps that may be taken, as of the last list(), in rising order. Some may not be whole.
  const std::vector<LocalStep>& steps() const { return listed_.steps; }
  void list();
  /// For a resume, if the tier has no step although a run has used it. Not collective.
  void warn_of_absence(std::optional<std::int64_t> resumed, const Run& run);
  std::string text() const { return folder_->root().text(); }
  /// Not collective.
  void pass_on_warnings(const Run& run);

  // In local_resume.cpp.

  /// `accept` sees the step's account before the load, and may throw. Throws an Error for which
  /// is_damage() holds if the step cannot be had, or UnusableStep for other ranks' files.
  LoadReport load(const LocalStep& step, Run& run, LoadOptions options,
                  const std::function<void(const Account&)>& accept);
  /// The run goes on from what load() last took or, if not `is_local`, from no step of this tier.
  void continue_from(std::int64_t step, bool is_local, std::optional<double> score, bool went_back,
                     std::int64_t newest_durable);

  /// Whether a save has followed the last resume. If not, begin_saving() comes before the next.
  bool is_saving() const { return next_.has_value(); }
  void begin_saving(const Run& run, std::set<std::int64_t> damaged);
  /// Makes room, and points the options at the tier. It never waits for the store.
  SaveTarget target_for(std::int64_t step, const Run& run, SaveOptions& options, bool is_last);
  /// Whether the tier had it.
  bool remove(std::int64_t step);

  Copier& copier() { return copier_; }

 private:
  struct Loaded {
    Pin step;
    std::string id{};
    ReadLabels::Reply labels{};
    std::optional<double> score{};  // On rank 0.
  };

  Collective call(const char* verb) const { return {options_.ranks, {verb, "local"}}; }
  void list(bool is_opening);
  std::int64_t rank_count() const { return options_.ranks != nullptr ? options_.ranks->size() : 0; }
  /// For rank 0.
  Labels labels_of(const LocalStep& step) const;
  Loaded gather(const LocalStep& step, bool checks_first);
  void finish_save(const Pin& step, bool is_last, Collective& collective);

  std::shared_ptr<Keeper> keeper_;
  DirectoryOptions options_;
  std::shared_ptr<LocalFolder> folder_;
  Copier copier_;
  std::vector<std::string> warnings_;
  ListLocal::Reply listed_;
  bool was_used_ = false;  // On rank 0: whether any step may have the present branch.

  Loaded loaded_;
  bool has_resumed_here_ = false;
  Pin standing_;                   // The newest healthy step, which a crash would go back to.
  std::optional<LocalStep> next_;  // All but its step, and the last part of its serial.
  std::int64_t saves_ = 0;
  std::int64_t last_serial_ = 0;  // Of the saves that have finished.
  std::int64_t scored_step_ = -1;
  std::optional<double> score_;
  bool went_back_ = false;
  bool owes_a_copy_ = false;  // Of the resumed step.
  bool is_confirmed_ = false;
};

}  // namespace optstate::detail
