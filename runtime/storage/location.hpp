// A name and the storage that it is in. Formats and drivers reach files through this alone.
#pragma once

#include <functional>
#include <string_view>

#include "storage/volume.hpp"

namespace optstate::detail {

/// All throw Error, and never take a failure for absence. What only a disk needs, such as making
/// and syncing directories, does nothing in another storage.
class Location {
 public:
  /// Null is the local disk.
  Location(std::filesystem::path path = {}, Storage* storage = nullptr);

  Storage* storage() const { return volume_.get(); }
  Volume::Traits traits() const { return volume_->traits(); }
  const std::filesystem::path& path() const { return path_; }
  std::string text() const { return path_.string(); }
  Location parent() const { return {path_.parent_path(), storage()}; }
  Location operator/(const std::string& name) const { return {path_ / name, storage()}; }
  /// The same for a file that becomes part of a checkpoint only once its index names it.
  Location part(const std::string& name, FileRole role = FileRole::part) const;

  /// One that stays true if the working directory changes. Refuses a URL or `~` as a local path.
  Location absolute() const { return {volume_->absolute(path_), storage()}; }
  /// Equal for two names of one file.
  std::string identity() const { return volume_->identity(path_); }

  /// Nothing unless it is a file.
  std::optional<std::uint64_t> file_size() const { return volume_->file_size(path_); }
  /// Whether a file is there, or a link that leads nowhere.
  bool is_taken() const { return volume_->is_taken(path_); }
  bool is_directory(Links links = Links::follow) const {
    return volume_->is_directory(path_, links);
  }

  /// Null if it is a directory. Throws if there is nothing.
  std::shared_ptr<Input> open() const { return volume_->input(path_); }
  /// Null if there is nothing.
  std::shared_ptr<Input> open_if_there() const { return volume_->input_if_there(path_, nullptr); }
  /// Opens a file of this directory that a checkpoint's index names, so its absence is damage.
  std::shared_ptr<Input> open_part(const std::string& name,
                                   const std::shared_ptr<OpenFiles>& pool = nullptr) const;
  /// Durably and atomically. `fill` writes all `size` bytes.
  void replace(std::uint64_t size, const std::function<void(Output&)>& fill) const;
  void replace(std::string_view bytes) const;
  /// `fill` may end early, and returns the size. False, and nothing is done, if the storage must
  /// know the size ahead.
  bool replace_up_to(std::uint64_t most, const std::function<std::uint64_t(Output&)>& fill) const;
  /// It may be gone already.
  void remove() const { volume_->remove(path_); }
  /// For a file that other code wrote.
  void sync_file() const { volume_->sync_file(path_); }
  /// Atomically, and not yet durably. False if it is gone. Only a disk can do this.
  bool move_to(const Location& target) const { return volume_->move(path_, target.path_); }

  /// Sorted.
  std::vector<std::string> list() const;
  /// The names that are `wanted`, each with whether it is a directory.
  std::vector<std::pair<std::string, bool>> list_kinds(
      const std::function<bool(const std::string&)>& wanted) const;
  /// With any missing parents, durably. It may exist already.
  void make_directory() const { volume_->make_directory(path_); }
  void sync_directory() const { volume_->sync_directory(path_); }
  void remove_directory_if_empty() const { volume_->remove(text() + "/"); }
  /// See Storage::lock().
  std::shared_ptr<void> lock() const { return volume_->lock(path_); }

 private:
  std::filesystem::path path_;
  FileRole role_ = FileRole::whole;
  std::shared_ptr<Volume> volume_;
};

/// Runs `body`, and returns the size of the files that it replaced on this thread. Those of a
/// nested call count only for that.
std::uint64_t bytes_written_by(const std::function<void()>& body);

/// Refuses a name from a file that is absolute or goes up.
void require_inside_directory(const std::string& name);

/// Runs `body`, and starts each of its problems with the file's name.
void naming_file(const std::string& name, const std::function<void()>& body);

/// For tidying up, whose failure must not hide a call's own outcome.
void quietly(const std::function<void()>& tidy_up);

}  // namespace optstate::detail
