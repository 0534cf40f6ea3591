#include "storage/posix/atomic_file.hpp"

#include <array>
#include <climits>

#include "state/failure.hpp"
#include "storage/location.hpp"
#include "storage/posix/directory.hpp"
#include "storage/posix/os.hpp"

namespace optstate::detail {
namespace {

namespace fs = std::filesystem;

// So many of a folder's names cost less than a sync does.
constexpr std::uint64_t kNamesToLookAt = 1024;

// Also follows a link whose target does not exist yet.
fs::path final_target(const fs::path& path) {
  constexpr int kMostLinks = 40;
  fs::path target = fs::absolute(path);
  for (int i = 0; i < kMostLinks; ++i) {
    const std::optional<struct stat> status = status_of(target, Links::keep);
    if (!status || !S_ISLNK(status->st_mode)) return target;
    std::array<char, PATH_MAX> link{};
    const ssize_t size =
        retrying([&] { return os().readlink(target.c_str(), link.data(), link.size()); });
    if (size < 0) fail_with_errno("reading its symbolic link");
    target = target.parent_path() / std::string_view(link.data(), static_cast<std::size_t>(size));
  }
  fail(Code::io, "its symbolic links form a loop");
}

// The search grows with the file, so that many small saves to one folder take no quadratic time.
void remove_killed_saves(const fs::path& target, std::uint64_t size) {
  const fs::path folder = target.parent_path();
  for (const std::string& name : list_directory(folder, kNamesToLookAt + (size >> 10U))) {
    if (is_abandoned_temporary(name, target)) remove_file(folder / name);
  }
}

// Parts get new names with each save, which start and end alike: rank-*.optstate, __*.distcp.
std::optional<struct stat> earlier_part(const fs::path& part) {
  if (!is_existing_directory(part.parent_path())) return std::nullopt;
  const std::string own = part.filename();
  const std::string start = own.substr(0, own.find_first_of("0123456789"));
  for (const fs::path name : list_directory(part.parent_path(), kNamesToLookAt)) {
    if (!name.native().starts_with(start) || name.extension() != part.extension()) continue;
    const std::optional<struct stat> status = status_of(part.parent_path() / name);
    if (status && S_ISREG(status->st_mode)) return status;
  }
  return std::nullopt;
}

void copy_permissions(const struct stat& old, const Descriptor& file) {
  // Some file systems have no permissions to keep, and only a group's members can give it a file.
  const auto succeeds = [](const char* action, const auto& call) {
    if (retrying(call) == 0) return true;
    if (errno != EPERM && errno != ENOTSUP && errno != ENOSYS && errno != EINVAL)
      fail_with_errno(action);
    return false;
  };
  mode_t mode = old.st_mode & 07777U;
  if (file.status().st_gid != old.st_gid &&
      !succeeds("fchown", [&] { return os().fchgrp(file.get(), old.st_gid); })) {
    mode &= ~070U | (mode << 3U);  // The new group gets no more than everyone had.
  }
  succeeds("fchmod", [&] { return os().fchmod(file.get(), mode); });
}

class AtomicFile final : public Output {
 public:
  AtomicFile(fs::path target, FileRole role, bool replaces)
      : role_(role),
        replaces_(replaces),
        target_(std::move(target)),
        temporary_(temporary_for(target_)) {}
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile() override {
    file_.reset();
    if (!stays_) retrying([&] { return os().unlink(temporary_.c_str()); });
  }

  void create(const std::optional<struct stat>& model, std::uint64_t size) {
    file_ = File::create(temporary_, model || role_ == FileRole::scratch ? 0600 : 0666);
    if (model) copy_permissions(*model, file_->descriptors()->buffered);
    if (size > 0) file_->reserve(size);
  }

  void write_with(Cache cache, std::uint64_t offset, std::span<const std::byte> bytes) override {
    file_->write(offset, bytes, cache);
  }

  void publish() override {
    role_ == FileRole::scratch ? file_->close() : file_->sync_and_close();
    try {
      if (!rename_path(temporary_, target_)) fail(Code::io, "its temporary file was removed");
    } catch (const Error& error) {
      quietly([&] { stays_ = replaces_ && !status_of(target_) && status_of(temporary_); });
      if (stays_) rescue(error);
      throw;
    }
    stays_ = true;
    if (role_ == FileRole::scratch) return;
    sync_directory(target_.parent_path(),
                   role_ == FileRole::whole
                       ? "the new file is in place, but may not outlast a power loss: "
                       : "");
  }

 private:
  // Linux's SMB client removes a target that is open, and then fails. This is now the only copy,
  // so it gets a name that no later save clears away.
  [[noreturn]] void rescue(const Error& cause) const {
    fs::path kept = temporary_;
    const fs::path visible = target_.string() + ".new";
    quietly([&] { kept = rename_path(temporary_, visible) ? visible : kept; });
    fail(Code::io, cause.what(), ", and the file system removed the old file; the new one is ",
         kept.string(), ", so rename that once no program has the old one open");
  }

  FileRole role_;
  bool replaces_;
  fs::path target_;
  fs::path temporary_;
  std::shared_ptr<File> file_;
  bool stays_ = false;
};

}  // namespace

std::unique_ptr<Output> atomic_file(const fs::path& path, std::uint64_t size, Sized sized,
                                    FileRole role) {
  const bool is_whole = role == FileRole::whole;
  if (!path.has_filename()) fail(Code::io, "the path names no file");
  const fs::path target = is_whole ? final_target(path) : fs::absolute(path);
  const std::optional<struct stat> old = status_of(target);
  if (old && !S_ISREG(old->st_mode))
    fail(Code::io, S_ISDIR(old->st_mode) ? "it is a directory" : "it is not a regular file");
  if (is_whole) quietly([&] { remove_killed_saves(target, size); });
  auto file = std::make_unique<AtomicFile>(target, role, old.has_value());
  file->create(old || is_whole ? old : earlier_part(target), sized == Sized::exactly ? size : 0);
  return file;
}

}  // namespace optstate::detail
