#pragma once

#include <memory>

namespace optstate {

namespace detail {
struct Access;
class BackgroundSave;
}  // namespace detail

/// A save that is being written in the background. Move-only; use it from one thread at a time.
///
/// Destroying or overwriting a handle waits for its save, so keep it for as long as the save
/// should overlap with training. A failure that wait() never delivered is printed to stderr, and
/// thrown by the process's next save before that one starts.
class [[nodiscard]] SaveHandle {
 public:
  /// Stands for no save: it is done, and has not failed.
  SaveHandle() noexcept;
  SaveHandle(SaveHandle&& other) noexcept;
  SaveHandle& operator=(SaveHandle&& other) noexcept;
  ~SaveHandle();

  /// Returns once the file is durable, or throws the save's Error.
  void wait();
  /// Whether wait() would return or throw at once.
  bool done() const;
  /// Asks the save to stop and leave the old file. wait() then throws Code::cancelled, unless the
  /// save had already got too far.
  void cancel();

 private:
  friend struct detail::Access;
  explicit SaveHandle(std::unique_ptr<detail::BackgroundSave> save) noexcept;

  std::unique_ptr<detail::BackgroundSave> save_;
};

/// Background saves keep their snapshot memory for the next one. This frees what is not in use.
void release_snapshot_memory();

}  // namespace optstate
