#include "pipeline/tiers/local_folder.hpp"

#include <unistd.h>

#include <algorithm>

#include "formats/registry.hpp"
#include "formats/sharded/sharded_files.hpp"
#include "pipeline/tiers/file_copy.hpp"
#include "sharding/collective.hpp"
#include "state/failure.hpp"
#include "storage/posix/os.hpp"

namespace optstate::detail {
namespace {

constexpr const char* kDamagedSuffix = ".damaged";

// A node's folders, such as /dev/shm, are open to all of its users.
Location private_folder(const std::filesystem::path& path, const Ranks* ranks) {
  Location folder;
  Collective collective(ranks, {"CheckpointDirectory"});
  collective.guard([&] {
    naming_file("the local folder " + path.parent_path().string(), [&] {
      folder = Location(path).absolute();
      folder.make_directory();
      if (::chmod(folder.path().c_str(), S_IRWXU) != 0 && errno == EPERM &&
          ::access(folder.path().c_str(), W_OK) != 0)
        fail_with_errno("using it");
    });
    collective.agree();
  });
  return folder;
}

}  // namespace

LocalFolder::LocalFolder(const std::filesystem::path& root, const Ranks* ranks,
                         const std::string& word, std::optional<std::int64_t> wanted_replicas,
                         const Connect& connect)
    : root_(private_folder(root, ranks)),
      nodes_(ranks, root_, word),
      replicas_(std::min<std::int64_t>(wanted_replicas.value_or(1), nodes_.count() - 1)) {
  for (int origin = 0; origin < nodes_.rank_count(); ++origin) {
    if (std::ranges::count(nodes_.holders(origin, replicas_), nodes_.rank()) > 0)
      replicated_.push_back(origin);
  }
  Collective collective(ranks, {"CheckpointDirectory"});
  collective.guard([&] {
    if (nodes_.count() > 1) peers_.emplace(connect(word), *ranks, word, root_);
    if (nodes_.is_leader()) naming_file(root_.text(), [&] { lock_ = root_.lock(); });
    collective.agree();
  });
}

std::vector<LocalStep> LocalFolder::steps() const {
  std::vector<LocalStep> found;
  for (const std::string& name : disk_->list(root_.text())) {
    if (const auto step = LocalStep::named(name.substr(0, name.find('/')))) found.push_back(*step);
  }
  std::ranges::sort(found);
  return found;
}

std::vector<LocalStep> LocalFolder::committed() const {
  std::vector<LocalStep> found = steps();
  std::erase_if(found, [&](const LocalStep& step) {
    const auto has = [&](const std::string& name) { return (place_of(step) / name).is_taken(); };
    return !has(step.index_name()) && !has(step.index_name() + kDamagedSuffix);
  });
  return found;
}

std::vector<std::string> LocalFolder::files_of(const LocalStep& step) const {
  try {
    return place_of(step).list();
  } catch (const Error&) {
    if (place_of(step).is_directory()) throw;
    return {};
  }
}

bool LocalFolder::check(const LocalStep& step, const std::string& name) const {
  try {
    verify_file(place_of(step), name);
    return true;
  } catch (const Error& error) {
    if (!is_damage(error)) throw;
    (place_of(step) / name).move_to(place_of(step) / (name + kDamagedSuffix));
    return false;
  }
}

void LocalFolder::fetch(const LocalStep& step, const std::string& name, const Numbers& holders) {
  if ((place_of(step) / name).is_taken()) return;
  for (const std::int64_t rank : holders) {
    const auto file =
        peers_ ? peers_->open(static_cast<int>(rank), step.name() + "/" + name) : nullptr;
    if (!file) continue;
    copy_bytes(*file, shared_place_of(step).part(name));
    if (check(step, name)) return;
  }
  fail(Code::damaged, "no sound copy of ", name, " could be had");
}

void LocalFolder::fetch_replicas(const LocalStep& step, const std::string& id) {
  // Each gets a second try, since its bytes may have changed on their way.
  for (const int origin : replicated_) fetch(step, rank_file_name(origin, id), {origin, origin});
}

std::shared_ptr<Input> LocalFolder::input_if_there(const Name& name,
                                                   const std::shared_ptr<OpenFiles>& pool) {
  std::shared_ptr<Input> file = disk_->input_if_there(name, pool);
  const int origin = origin_of(name.filename());
  if (file || !peers_ || origin < 0 || origin >= nodes_.rank_count() || origin == nodes_.rank())
    return file;
  return peers_->open(origin, name.parent_path().filename() / name.filename());
}

std::unique_ptr<Output> LocalFolder::output(const Name& name, std::uint64_t size, Sized sized,
                                            FileRole role) {
  make_directory(name.parent_path());
  const int origin = origin_of(name.filename());
  return origin < 0 ? disk_->output(name, size, sized, role)
                    : reused_.output(spare_of(origin).path(), name, size);
}

void LocalFolder::make_directory(const Name& name) {
  require_present();
  disk_->make_directory(name);
}

// It is not made again, since its file system may have been unmounted.
void LocalFolder::require_present() const {
  if (!root_.is_directory()) fail(Code::io, "the local folder ", root_.text(), " is missing");
}

}  // namespace optstate::detail
