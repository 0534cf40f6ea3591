// One save of a framework's checkpoint folder, to which every rank may add files.
#pragma once

#include "sharding/meeting.hpp"
#include "storage/staging_folder.hpp"

namespace optstate::detail {

/// Each rank fills a folder of its own. Its leader gathers those, and commits the whole.
class FolderSave {
 public:
  /// Stages in `home`, on the folder's file system, under a name that `purpose` decides.
  FolderSave(const std::filesystem::path& folder, const std::filesystem::path& home,
             const std::string& purpose, Meeting meeting);
  FolderSave(const FolderSave&) = delete;
  FolderSave& operator=(const FolderSave&) = delete;
  ~FolderSave() { close(); }

  const std::filesystem::path& staged() const { return staging_.value().location().path(); }
  bool is_leader() const { return meeting_.is_leader(); }
  bool is_finished() const { return is_finished_; }

  /// Returns, on every rank, once the checkpoint is durable. A second call does nothing. See
  /// file_list_of() for `self_checked`.
  void finish(const NameSet& self_checked);
  /// Removes what is still staged. If a leader has not finished, its ranks fail.
  void close() noexcept;

 private:
  void lead(const Meeting::Notes& folders, const NameSet& self_checked);
  void follow();

  std::string action_;
  Location folder_;
  Meeting meeting_;
  std::optional<StagingFolder> staging_;
  bool is_finished_ = false;
};

}  // namespace optstate::detail
