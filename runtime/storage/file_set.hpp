// The one way in which several files become a checkpoint all at once.
#pragma once

#include <set>

#include "storage/location.hpp"

namespace optstate::detail {

/// Relative to a directory.
using NameSet = std::set<std::string>;

/// How one kind of checkpoint names its files: parts, and an index that names them.
struct SetLayout {
  const char* index;
  /// Whether the name is one that only this layout gives, so that it needs no index to be removed.
  bool (*is_part)(const std::string& name) = nullptr;
  /// Those that the directory's index names, or none without one. Throws Error if it is unreadable.
  NameSet (*parts_in)(const Location& directory) = nullptr;
};

/// The checkpoint in one directory. New parts are made durable where no reader takes them, one
/// atomic step commits them, and only then do the old ones go. So whenever a kill, a failure or a
/// power loss strikes, the old checkpoint or the new one is whole. All throw Error.
class FileSet {
 public:
  FileSet(Location directory, const SetLayout& layout)
      : directory_(std::move(directory)), layout_(&layout) {}

  // Parts whose names are new with each save are written beside the old ones, in any storage.

  /// Creates and locks the directory, and removes what killed saves left beside a checkpoint.
  void begin();
  /// Call once the parts are durable. `replace_index` is the atomic step. Then the lock ends.
  void commit(const NameSet& parts, const std::function<void()>& replace_index);
  /// The index goes first. The directory stays if it holds anything else.
  void remove() const;

  // Parts whose names are fixed are written to a StagingFolder, on a disk.

  /// Commits the files of `staged`, with the index that `index_of` makes, by renaming that folder.
  /// If the directory exists, its other files stay, and the parts then move in one by one.
  /// Where no folder can be renamed, they first gather inside it, and the index commits them.
  void commit_staged(const Location& staged,
                     const std::function<std::string(const NameSet&)>& index_of) const;
  /// Moves in what a killed commit_staged() did not. Readers call it first, and may do so at once.
  void finish_moving() const;

 private:
  std::optional<NameSet> committed_parts() const;
  void remove_parts_but(const NameSet& kept) const;

  Location directory_;
  const SetLayout* layout_;
  std::shared_ptr<void> lock_;
  bool had_checkpoint_ = false;
};

}  // namespace optstate::detail
