// The local disk. Its files can be mapped, and can bypass the page cache.
#include "state/failure.hpp"
#include "storage/posix/atomic_file.hpp"
#include "storage/posix/directory.hpp"
#include "storage/posix/directory_lock.hpp"
#include "storage/posix/os.hpp"

namespace optstate {
namespace detail {
namespace {

namespace fs = std::filesystem;

class Disk final : public Volume {
 public:
  std::shared_ptr<Source> open(const std::string& name) override {
    return file_size(name) ? File::open_if_there(name) : nullptr;
  }

  std::unique_ptr<Sink> create(const std::string& name, std::uint64_t size) override {
    make_directory(fs::absolute(name).parent_path());
    return output(name, size, Sized::exactly, FileRole::whole);
  }

  std::unique_ptr<Sink> create_up_to(const std::string& name, std::uint64_t most) override {
    make_directory(fs::absolute(name).parent_path());
    return output(name, most, Sized::at_most, FileRole::whole);
  }

  std::vector<std::string> list(const std::string& directory) override {
    std::vector<std::string> names;
    if (!is_existing_directory(directory)) return names;
    for (const std::string& name : list_directory(directory)) {
      if (name == kLockFile || target_of_temporary(name)) continue;
      names.push_back(is_existing_directory(Name(directory) / name) ? name + "/" : name);
    }
    return names;
  }

  void remove(const std::string& name) override {
    if (!name.ends_with('/')) return remove_file(name);
    retrying([&] { return os().rmdir(name.c_str()); });
  }

  std::shared_ptr<void> lock(const std::string& directory) override {
    if (!is_existing_directory(directory)) make_directory(directory);
    return std::make_shared<DirectoryLock>(directory);
  }

  Traits traits() const override {
    return {.can_map = true, .is_cheap_to_ask = true, .fails_for_good = true};
  }

  Name absolute(const Name& name) override {
    require_local_path(name);
    return name.empty() ? name : fs::absolute(name);
  }

  std::string identity(const Name& name) override {
    std::error_code ignored;
    return fs::weakly_canonical(fs::absolute(name, ignored), ignored);
  }

  std::optional<std::uint64_t> file_size(const Name& name) override {
    const std::optional<struct stat> status = status_of(name);
    if (!status || !S_ISREG(status->st_mode)) return std::nullopt;
    return status->st_size;
  }

  bool is_taken(const Name& name) override { return status_of(name, Links::keep).has_value(); }

  bool is_directory(const Name& name, Links links) override {
    return is_existing_directory(name, links);
  }

  Children children(const Name& directory) override {
    Children found;
    for (const std::string& name : list_directory(directory)) found[name] = std::nullopt;
    return found;
  }

  std::shared_ptr<Input> input(const Name& name) override {
    return is_existing_directory(name) ? nullptr : File::open(name);
  }

  std::shared_ptr<Input> input_if_there(const Name& name,
                                        const std::shared_ptr<OpenFiles>& pool) override {
    return File::open_if_there(name, pool);
  }

  std::unique_ptr<Output> output(const Name& name, std::uint64_t size, Sized sized,
                                 FileRole role) override {
    // An NFS client may remember that the directory was absent. Creating it asks the server.
    if (role != FileRole::whole) os().mkdir(name.parent_path().c_str());
    return atomic_file(name, size, sized, role);
  }

  void make_directory(const Name& name) override { detail::make_directory(name); }
  void sync_directory(const Name& name) override { detail::sync_directory(name); }
  void sync_file(const Name& name) override { File::open(name)->sync_and_close(); }

  bool move(const Name& from, const Name& to) override { return rename_path(from, to); }
};

}  // namespace
}  // namespace detail

Storage& local_storage() {
  // Never destroyed, since a background save may still be finishing while the program exits.
  static auto* const storage = new detail::Disk;
  return *storage;
}

}  // namespace optstate
