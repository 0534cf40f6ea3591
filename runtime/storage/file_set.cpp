#include "storage/file_set.hpp"

#include <future>

#include "state/failure.hpp"
#include "storage/posix/atomic_file.hpp"
#include "storage/staging_folder.hpp"

namespace optstate::detail {
namespace {

// A staged checkpoint that is committed, inside the directory whose files it replaces.
constexpr const char* kReadyFolder = "_optstate-ready";

}  // namespace

// Nothing if that cannot be told.
std::optional<NameSet> FileSet::committed_parts() const {
  try {
    if (layout_->parts_in != nullptr) return layout_->parts_in(directory_);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a damaged index can still be replaced.
  }
  return std::nullopt;
}

void FileSet::remove_parts_but(const NameSet& kept) const {
  for (const std::string& name : directory_.list()) {
    if (name == layout_->index || kept.contains(name)) continue;
    const std::string meant = target_of_temporary(name).value_or(name);
    if (meant == layout_->index || layout_->is_part(meant)) (directory_ / name).remove();
  }
}

void FileSet::begin() {
  directory_.make_directory();
  lock_ = directory_.lock();
  // With no index, the files here may be the only copy of a run, so they stay for now.
  const NameSet live = committed_parts().value_or(NameSet());
  had_checkpoint_ = !live.empty();
  if (live.empty()) return;
  // A killed save may have renamed its index and not synced it. Until that is done, a power loss
  // could bring back the index whose files are about to go.
  directory_.sync_directory();
  remove_parts_but(live);
}

void FileSet::commit(const NameSet& parts, const std::function<void()>& replace_index) {
  try {
    replace_index();
  } catch (...) {
    // A request that failed here may yet reach a store, and its index then needs the parts. So does
    // one that was rescued when the old index was lost.
    const NameSet live =
        directory_.traits().fails_for_good ? committed_parts().value_or(parts) : parts;
    if (live != parts && !(live.empty() && had_checkpoint_)) {
      for (const std::string& name : parts) quietly([&] { (directory_ / name).remove(); });
    }
    throw;
  }
  // What stays behind only takes space, and the next save tries again.
  quietly([&] { remove_parts_but(parts); });
  lock_.reset();
}

void FileSet::remove() const {
  {
    const std::shared_ptr<void> lock = directory_.lock();
    (directory_ / layout_->index).remove();
    directory_.sync_directory();
    remove_parts_but({});
  }
  directory_.remove_directory_if_empty();
}

void FileSet::commit_staged(const Location& staged,
                            const std::function<std::string(const NameSet&)>& index_of) const {
  NameSet parts = files_under(staged);
  parts.erase(layout_->index);
  if (parts.empty()) fail(Code::io, "no file was written");
  // The disk works while the index's checksums are computed.
  std::future<void> synced = std::async([&] {
    for (const std::string& name : parts) (staged / name).sync_file();
    sync_folders_of(parts, staged);
  });
  const std::string index = index_of(parts);
  synced.get();
  staged.part(layout_->index).replace(index);

  const bool exists = directory_.is_directory();
  const Location ready = directory_ / kReadyFolder;
  const Location target = exists ? ready : directory_;
  exists ? finish_moving() : target.parent().make_directory();
  remove_tree(ready);
  std::optional<bool> has_moved = try_to_move(staged, target);
  if (!has_moved) {
    move_files(parts, staged, ready);
    has_moved = files_under(ready) == parts;
    if (*has_moved) move_files({layout_->index}, staged, ready);
  }
  if (!*has_moved) fail(Code::busy, "another writer removed its temporary folder");
  target.parent().sync_directory();
  if (exists || ready.is_directory()) finish_moving();
}

// The index moves last, and so marks the end.
void FileSet::finish_moving() const {
  const Location ready = directory_ / kReadyFolder;
  if (!ready.is_directory()) return;
  const NameSet parts = layout_->parts_in(ready);
  if (parts.empty()) return;  // A writer may be filling it.
  NameSet stale;
  try {
    stale = layout_->parts_in(directory_);
  } catch (const Error& error) {
    if (error.code() == Code::io) throw;  // Else it is damaged, and can still be replaced.
  }
  std::erase_if(stale, [&](const std::string& name) { return parts.contains(name); });
  directory_.sync_directory();  // Whoever committed may not have got this far.
  move_files(parts, ready, directory_);
  // Only the old index accounts for these, so they go before it does.
  for (const std::string& name : stale) (directory_ / name).remove();
  sync_folders_of(stale, directory_);
  move_files({layout_->index}, ready, directory_);
  quietly([&] { remove_tree(ready); });
}

}  // namespace optstate::detail
