#include "sharding/folder_save.hpp"

#include "formats/folder/file_list.hpp"
#include "state/failure.hpp"
#include "state/interruption.hpp"

namespace optstate::detail {

FolderSave::FolderSave(const std::filesystem::path& folder, const std::filesystem::path& home,
                       const std::string& purpose, Meeting meeting)
    : action_("cannot save " + folder.string()),
      folder_(std::filesystem::absolute(folder)),
      meeting_(std::move(meeting)) {
  try {
    naming_action(action_, [&] {
      staging_.emplace(std::filesystem::absolute(home), c10::str(purpose, "/", meeting_.rank()));
    });
  } catch (...) {
    close();
    throw;
  }
}

void FolderSave::finish(const NameSet& self_checked) {
  if (is_finished_) return;
  naming_action(action_, [&] {
    const Meeting::Notes folders = meeting_.gather(staged());
    is_leader() ? lead(folders, self_checked) : follow();
  });
}

void FolderSave::lead(const Meeting::Notes& folders, const NameSet& self_checked) {
  const Location own(staged());
  for (const std::optional<std::string>& folder : folders) {
    if (!folder) continue;
    const Location theirs(*folder);
    NameSet names = files_under(theirs);
    std::erase_if(names, [&](const std::string& name) { return (own / name).is_taken(); });
    move_files(names, theirs, own);
  }
  FileSet(folder_, kListedSet).commit_staged(own, [&](const NameSet& names) {
    return file_list_of(own, names, self_checked);
  });
  is_finished_ = true;
  meeting_.announce(/*has_succeeded=*/true);
}

void FolderSave::follow() {
  meeting_.await_leader();
  // Files are left if this rank came late, or does not share its leader's disk.
  NameSet left = files_under(staged());
  for (const std::string& name : kListedSet.parts_in(folder_)) left.erase(name);
  staging_.value().publish_each(left, folder_);
  is_finished_ = true;
}

void FolderSave::close() noexcept {
  staging_.reset();
  if (std::exchange(is_finished_, true) || !is_leader()) return;
  try {
    const Uninterruptible briefly;
    meeting_.announce(/*has_succeeded=*/false);
  } catch (...) {  // NOLINT(bugprone-empty-catch): it must not hide why the save failed.
  }
}

}  // namespace optstate::detail
