#include "storage/staging_folder.hpp"

#include <array>
#include <cstdio>

#include "storage/checksum.hpp"

namespace optstate::detail {
namespace {

// No framework takes this for a checkpoint, and Hugging Face does not upload it. Accelerate takes
// the name whose first number is highest for the newest.
std::string staging_name(const std::string& purpose) {
  const std::uint64_t crc = checksum_of(Checksum::crc32, std::as_bytes(std::span(purpose)));
  std::array<char, 32> name{};
  std::snprintf(name.data(), name.size(), "_optstate-saving-0-%08x", static_cast<unsigned>(crc));
  return name.data();
}

}  // namespace

StagingFolder::StagingFolder(const Location& home, const std::string& purpose)
    : location_(home / staging_name(purpose)) {
  remove_tree(location_);
  location_.make_directory();
}

StagingFolder::~StagingFolder() {
  quietly([&] { remove_tree(location_); });
}

void StagingFolder::publish_each(const NameSet& names, const Location& folder) const {
  for (const std::string& name : names) (location_ / name).sync_file();
  move_files(names, location_, folder);
}

NameSet files_under(const Location& folder) {
  NameSet names;
  if (!folder.is_directory(Links::keep)) return names;
  for (const std::string& name : folder.list()) {
    if ((folder / name).file_size()) names.insert(name);
    for (const std::string& inner : files_under(folder / name))
      names.insert(std::filesystem::path(name) / inner);
  }
  return names;
}

void sync_folders_of(const NameSet& names, const Location& root) {
  NameSet folders;
  for (std::filesystem::path path : names) {
    while (path.has_relative_path()) folders.insert(path = path.parent_path());
  }
  for (const std::string& name : folders) {
    if ((root / name).is_directory()) (root / name).sync_directory();
  }
}

std::optional<bool> try_to_move(const Location& from, const Location& to) {
  try {
    return from.move_to(to);
  } catch (const Error& error) {
    if (error.code() != Code::unsupported || !from.is_directory(Links::keep)) throw;
    return std::nullopt;
  }
}

void move_files(const NameSet& names, const Location& from, const Location& to) {
  for (const std::string& name : names) {
    const Location target = to / name;
    if (!target.parent().is_directory()) target.parent().make_directory();
    if (try_to_move(from / name, target).has_value()) continue;
    move_files(files_under(from / name), from / name, target);
    remove_tree(from / name);
  }
  sync_folders_of(names, to);
}

void remove_tree(const Location& root) {
  if (!root.is_directory(Links::keep)) return root.remove();
  for (const std::string& name : root.list()) remove_tree(root / name);
  root.remove_directory_if_empty();
}

}  // namespace optstate::detail
