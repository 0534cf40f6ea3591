#include "support/power_loss_os.hpp"

#include <fcntl.h>

#include <fstream>

#include "support/support.hpp"

namespace optstate::test {

namespace fs = std::filesystem;

std::size_t PowerLossOs::now() {
  const std::scoped_lock lock(mutex_);
  return events_.size();
}

int PowerLossOs::number_of(const fs::path& path) const {
  int number = kRoot;
  for (const fs::path& step : path.lexically_relative(root_)) {
    if (step.empty() || step == ".") continue;
    const auto found = names_.find({number, step});
    if (found == names_.end()) return kOutside;
    number = found->second;
  }
  return number;
}

PowerLossOs::Place PowerLossOs::place_of(const fs::path& path) const {
  const fs::path named = path.has_filename() ? path : path.parent_path();
  return {number_of(named.parent_path()), named.filename()};
}

int PowerLossOs::add_name(int result, const char* path) {
  if (result < 0 || number_of(path) != kOutside) return result;
  const int file = names_[place_of(path)] = static_cast<int>(events_.size());
  events_.push_back({.kind = Event::Kind::names,
                     .file = file,
                     .added = place_of(path),
                     .is_directory = fs::is_directory(path)});
  return result;
}

int PowerLossOs::remove_name(int result, const char* path) {
  if (result < 0) return result;
  events_.push_back({.kind = Event::Kind::names, .removed = place_of(path)});
  names_.erase(place_of(path));
  return result;
}

int PowerLossOs::open(const char* path, int flags, mode_t mode) {
  const std::scoped_lock lock(mutex_);
  const int fd = Os::open(path, flags, mode);
  if (fd < 0) return fd;
  if ((flags & O_CREAT) != 0) add_name(fd, path);
  opened_[fd] = number_of(path);
  return fd;
}

ssize_t PowerLossOs::pwrite(int fd, const void* data, std::size_t size, off_t offset) {
  const std::scoped_lock lock(mutex_);
  const ssize_t count = Os::pwrite(fd, data, size, offset);
  if (count > 0) {
    events_.push_back({.kind = Event::Kind::write,
                       .file = opened_.at(fd),
                       .offset = static_cast<std::size_t>(offset),
                       .bytes = std::string(static_cast<const char*>(data), count)});
  }
  return count;
}

int PowerLossOs::fsync(int fd) {
  const std::scoped_lock lock(mutex_);
  events_.push_back({Event::Kind::sync, opened_.at(fd)});
  return 0;
}

int PowerLossOs::rename(const char* from, const char* to) {
  const std::scoped_lock lock(mutex_);
  if (Os::rename(from, to) != 0) return -1;
  events_.push_back({Event::Kind::names, number_of(from), place_of(to), place_of(from)});
  names_.erase(events_.back().removed);
  names_[events_.back().added] = events_.back().file;
  return 0;
}

int PowerLossOs::unlink(const char* path) {
  const std::scoped_lock lock(mutex_);
  return remove_name(Os::unlink(path), path);
}

int PowerLossOs::mkdir(const char* path) {
  const std::scoped_lock lock(mutex_);
  return add_name(Os::mkdir(path), path);
}

int PowerLossOs::rmdir(const char* path) {
  const std::scoped_lock lock(mutex_);
  return remove_name(Os::rmdir(path), path);
}

bool PowerLossOs::is_synced(std::size_t event, std::size_t moment, Syncs syncs) const {
  const Event& done = events_[event];
  const bool is_write = done.kind == Event::Kind::write;
  if (syncs == (is_write ? Syncs::files_ignored : Syncs::directories_ignored)) return false;
  const int changed =
      is_write ? done.file : (done.added.second.empty() ? done.removed : done.added).first;
  for (std::size_t i = event + 1; i < moment; ++i) {
    if (events_[i].kind == Event::Kind::sync && events_[i].file == changed) return true;
  }
  return false;
}

void PowerLossOs::write_survivors(std::size_t moment, Syncs syncs, std::mt19937& random,
                                  const fs::path& out) const {
  std::map<Place, int> names;
  std::map<int, std::string> contents;
  for (std::size_t i = 0; i < moment; ++i) {
    const Event& event = events_[i];
    if (event.kind == Event::Kind::sync) continue;
    enum Fate : std::uint8_t { kept, lost, garbled };
    const auto fate =
        is_synced(i, moment, syncs)
            ? kept
            : static_cast<Fate>(random() % (event.kind == Event::Kind::write ? 3 : 2));
    if (fate == lost) continue;
    if (event.kind == Event::Kind::names) {
      names.erase(event.removed);
      if (!event.added.second.empty()) names[event.added] = event.file;
      continue;
    }
    std::string& bytes = contents[event.file];
    bytes.resize(std::max(bytes.size(), event.offset + event.bytes.size()));
    for (std::size_t at = 0; at < event.bytes.size(); ++at)
      bytes[event.offset + at] = fate == kept ? event.bytes[at] : static_cast<char>(random());
  }
  // A file's number is that of the event that created it.
  std::vector<std::pair<int, fs::path>> directories{{kRoot, out}};
  while (!directories.empty()) {
    const auto [directory, path] = directories.back();
    directories.pop_back();
    fs::create_directory(path);
    for (const auto& [place, file] : names) {
      if (place.first != directory) continue;
      if (events_[file].is_directory) {
        directories.emplace_back(file, path / place.second);
      } else {
        std::ofstream(path / place.second, std::ios::binary) << contents[file];
      }
    }
  }
}

void check_old_or_new_survives(PowerLossOs& os, const std::vector<std::size_t>& returned_at,
                               const std::function<int(const std::filesystem::path&)>& version_in) {
  using Syncs = PowerLossOs::Syncs;
  const auto count_bad = [&](Syncs syncs, int tries) {
    std::mt19937 random(1);
    int bad = 0;
    for (std::size_t moment = 0; moment <= os.now(); ++moment) {
      const auto returned = std::ranges::upper_bound(returned_at, moment) - returned_at.begin();
      for (int i = 0; i < tries; ++i) {
        const TempDir after;
        os.write_survivors(moment, syncs, random, after / "root");
        const int found = version_in(after / "root");
        bad += found == returned || found == returned + 1 ? 0 : 1;
      }
    }
    return bad;
  };
  CHECK(count_bad(Syncs::honoured, rounds(4)) == 0);
  CHECK(count_bad(Syncs::files_ignored, 1) > 0);
  CHECK(count_bad(Syncs::directories_ignored, 1) > 0);
}

}  // namespace optstate::test
