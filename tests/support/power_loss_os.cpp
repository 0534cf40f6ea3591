#include "support/power_loss_os.hpp"

#include <fcntl.h>

#include <fstream>

namespace optstate::test {

namespace fs = std::filesystem;

std::size_t PowerLossOs::now() {
  const std::scoped_lock lock(mutex_);
  return events_.size();
}

int PowerLossOs::change_names(int result, const char* added, const char* removed, int file) {
  if (result < 0) return result;
  files_.erase(removed);
  if (*added != '\0') files_[added] = file;
  events_.push_back({Event::Kind::names, file, added, removed});
  return result;
}

int PowerLossOs::open(const char* path, int flags, mode_t mode) {
  const std::scoped_lock lock(mutex_);
  const int fd = Os::open(path, flags, mode);
  opened_[fd] = path;
  const bool created = (flags & O_CREAT) != 0 && !files_.contains(path);
  return created ? change_names(fd, path, "", static_cast<int>(events_.size())) : fd;
}

ssize_t PowerLossOs::pwrite(int fd, const void* data, std::size_t size, off_t offset) {
  const std::scoped_lock lock(mutex_);
  const ssize_t count = Os::pwrite(fd, data, size, offset);
  if (count > 0) {
    events_.push_back({.kind = Event::Kind::write,
                       .file = files_.at(opened_.at(fd)),
                       .offset = static_cast<std::size_t>(offset),
                       .bytes = std::string(static_cast<const char*>(data), count)});
  }
  return count;
}

int PowerLossOs::fsync(int fd) {
  const std::scoped_lock lock(mutex_);
  const fs::path& path = opened_.at(fd);
  events_.push_back(fs::is_directory(path) ? Event{Event::Kind::sync_directory, kDirectory, path}
                                           : Event{Event::Kind::sync_file, files_.at(path)});
  return 0;
}

int PowerLossOs::rename(const char* from, const char* to) {
  const std::scoped_lock lock(mutex_);
  return change_names(Os::rename(from, to), to, from, files_.at(from));
}

int PowerLossOs::unlink(const char* path) {
  const std::scoped_lock lock(mutex_);
  return change_names(Os::unlink(path), "", path, kDirectory);
}

int PowerLossOs::mkdir(const char* path) {
  const std::scoped_lock lock(mutex_);
  return change_names(Os::mkdir(path), path, "", kDirectory);
}

int PowerLossOs::rmdir(const char* path) {
  const std::scoped_lock lock(mutex_);
  return change_names(Os::rmdir(path), "", path, kDirectory);
}

bool PowerLossOs::is_synced(std::size_t event, std::size_t moment, Syncs syncs) const {
  const Event& done = events_[event];
  const bool is_write = done.kind == Event::Kind::write;
  if (syncs == (is_write ? Syncs::files_ignored : Syncs::directories_ignored)) return false;
  const fs::path directory = (done.added.empty() ? done.removed : done.added).parent_path();
  for (std::size_t i = event + 1; i < moment; ++i) {
    const Event& later = events_[i];
    if (is_write ? later.kind == Event::Kind::sync_file && later.file == done.file
                 : later.kind == Event::Kind::sync_directory && later.added == directory)
      return true;
  }
  return false;
}

void PowerLossOs::write_survivors(std::size_t moment, Syncs syncs, std::mt19937& random,
                                  const fs::path& out) const {
  std::map<fs::path, int> names;
  std::map<int, std::string> contents;
  for (std::size_t i = 0; i < moment; ++i) {
    const Event& event = events_[i];
    if (event.kind > Event::Kind::write) continue;
    enum Fate : std::uint8_t { kept, lost, garbled };
    const auto fate =
        is_synced(i, moment, syncs)
            ? kept
            : static_cast<Fate>(random() % (event.kind == Event::Kind::write ? 3 : 2));
    if (fate == lost) continue;
    if (event.kind == Event::Kind::names) {
      names.erase(event.removed);
      if (!event.added.empty()) names[event.added] = event.file;
      continue;
    }
    std::string& bytes = contents[event.file];
    bytes.resize(std::max(bytes.size(), event.offset + event.bytes.size()));
    for (std::size_t at = 0; at < event.bytes.size(); ++at)
      bytes[event.offset + at] = fate == kept ? event.bytes[at] : static_cast<char>(random());
  }
  fs::create_directory(out);
  for (const auto& [name, file] : names) {
    const fs::path path = out / name.lexically_relative(root_);
    if (!fs::is_directory(path.parent_path())) continue;
    if (file == kDirectory) {
      fs::create_directory(path);
    } else {
      std::ofstream(path, std::ios::binary) << contents[file];
    }
  }
}

}  // namespace optstate::test
