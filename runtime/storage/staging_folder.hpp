// Folders on a disk that other code fills file by file. All throw Error.
#pragma once

#include "storage/file_set.hpp"

namespace optstate::detail {

/// A temporary folder in `home`. It starts empty, so the next one of the same `purpose` clears what
/// a killed process left.
class StagingFolder {
 public:
  StagingFolder(const Location& home, const std::string& purpose);
  StagingFolder(const StagingFolder&) = delete;
  StagingFolder& operator=(const StagingFolder&) = delete;
  ~StagingFolder();

  const Location& location() const { return location_; }
  /// Replaces each of these files of `folder` durably and atomically, but on its own.
  void publish_each(const NameSet& names, const Location& folder) const;

 private:
  Location location_;
};

/// At any depth. None if it is no directory.
NameSet files_under(const Location& folder);

/// Syncs each folder that lies on the way from `root` to one of the files, if it exists.
void sync_folders_of(const NameSet& names, const Location& root);

/// As Location::move_to(), but nothing if it is a folder, and the file system cannot rename those.
std::optional<bool> try_to_move(const Location& from, const Location& to);

/// Durably. Another process may be moving the same files.
void move_files(const NameSet& names, const Location& from, const Location& to);

/// A link is removed, and never what it points to.
void remove_tree(const Location& root);

}  // namespace optstate::detail
