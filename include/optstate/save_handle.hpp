#pragma once

#include <memory>

#include "optstate/report.hpp"

namespace optstate {

namespace detail {
struct Access;
class BackgroundSave;

/// Returns once no save with SaveOptions::overlap still reads live tensors. Cheap if there is none.
void finish_overlapped_copies();
}  // namespace detail

/// A save that is being written in the background. Move-only. Any number of threads may call
/// wait(), done() and cancel() at once, and each waiter gets the result.
///
/// Destroying or overwriting a handle waits for its save, so keep it for as long as the save
/// should overlap with training. exit() waits too. A failure that wait() never delivered is printed
/// to stderr, and thrown by the process's next save once that has been written.
///
/// In a forked child, wait() and cancel() throw Code::usage, and destruction does nothing.
class [[nodiscard]] SaveHandle {
 public:
  /// An empty handle, which behaves as if its save had succeeded.
  SaveHandle() noexcept;
  SaveHandle(SaveHandle&& other) noexcept;
  SaveHandle& operator=(SaveHandle&& other) noexcept;
  ~SaveHandle();

  /// Returns once the file is durable, or throws the save's Error.
  SaveReport wait();
  /// Whether wait() would return or throw at once.
  bool done() const;
  /// Asks the save to stop and leave the old file. wait() then throws Code::cancelled, unless the
  /// save had already got too far.
  void cancel();

 private:
  friend struct detail::Access;
  SaveHandle(std::unique_ptr<detail::BackgroundSave> save,
             std::shared_ptr<const SaveReport> report) noexcept;

  std::shared_ptr<const SaveReport> report_;  // The save fills it in before it ends.
  std::unique_ptr<detail::BackgroundSave> save_;
};

/// Background saves keep their snapshot memory for the next one. This frees what is not in use.
void release_snapshot_memory();

}  // namespace optstate
