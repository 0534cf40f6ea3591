// Saves and loads that are not collective, in a job of several processes.
#pragma once

#include "pipeline/run.hpp"
#include "storage/location.hpp"

namespace optstate::detail {

/// Who saved a file, and who is loading it.
struct Origin {
  /// A sharded checkpoint gives each rank its own part, so for one `saver` is the loader's rank.
  Place saver{};
  Place loader{};
  /// Files of one process and of other programs do not say.
  bool is_recorded = false;
  bool has_other_mesh = false;

  bool is_another_rank() const { return loader.size > 1 && loader.rank != saver.rank; }
  bool has_same_ranks() const {
    return loader.size == saver.size && !is_another_rank() && !has_other_mesh;
  }
};

/// For a file that one process of several writes.
void record_saver(Document& document, const Run& run);
/// Removes that record.
Origin take_origin(Document& document, Place loader);

/// Refuses what belongs to one process and was saved by another, or warns where that may be so.
void check_origin(Load& load);

/// Throws Error, on each of them, if several processes save to this place without ranks. A
/// process's first save waits up to a second to see that.
void require_sole_writer(const Location& target, const Run& run);
/// The same, unless the run has only what all processes are expected to have alike.
void require_sole_saver(const Location& target, const Run& run);

}  // namespace optstate::detail
