// The part of a load in which live objects change, and can still be changed back.
#pragma once

#include <deque>
#include <unordered_set>

#include "device/journal.hpp"
#include "pipeline/load/staging.hpp"
#include "sharding/messages.hpp"

namespace optstate::detail {

/// Entries take their state before any live tensor is overwritten, so that a refusal costs no copy
/// of the weights. One that has used such a tensor has seen old values, and takes its state again.
class Changes {
 public:
  explicit Changes(Load& load);

  /// Applies and confirms each entry. Throws what they throw, unless old values may be the cause.
  Tried try_out();
  /// With what all ranks found. If a try failed, this copies the live tensors so that undo() can
  /// follow their overwrite.
  void prepare_repeat(const Tried& all);
  /// After the overwrite.
  void repeat();
  /// For a handler. Rethrows its exception, or one with Code::partly_loaded if the undo fails too.
  [[noreturn]] void undo_and_rethrow();

 private:
  struct Change {
    const Planned* entry;
    Journal journal{};
    bool is_stale = false;
  };

  void apply(Change& change);
  void confirm(const Change& change);
  bool is_yet_to_be_filled(const at::Tensor& tensor);

  Load& load_;
  std::deque<Change> changes_;
  std::size_t begun_ = 0;
  bool is_repeating_ = false;
  Journal overwritten_;
  std::optional<std::unordered_set<const void*>> unfilled_;  // Storages.
};

/// Returns whether `action` ran to its end. If it was interrupted, the load's end throws that.
bool finishing_first(const std::function<void()>& action);

}  // namespace optstate::detail
