#include "storage/volume.hpp"

#include "storage/foreign_call.hpp"

namespace optstate::detail {
namespace {

class ForeignVolume final : public Volume {
 public:
  explicit ForeignVolume(Storage* storage) : storage_(storage->weak_from_this().lock(), storage) {}

  std::shared_ptr<Source> open(const std::string& name) override {
    return asking_storage([&] { return storage_->open(name); });
  }
  std::unique_ptr<Sink> create(const std::string& name, std::uint64_t size) override {
    return asking_storage([&] { return storage_->create(name, size); });
  }
  std::unique_ptr<Sink> create_up_to(const std::string& name, std::uint64_t most) override {
    return asking_storage([&] { return storage_->create_up_to(name, most); });
  }
  std::vector<std::string> list(const std::string& directory) override {
    return asking_storage([&] { return storage_->list(directory); });
  }
  void remove(const std::string& name) override {
    asking_storage([&] { storage_->remove(name); });
  }
  std::shared_ptr<void> lock(const std::string& directory) override {
    return asking_storage([&] { return storage_->lock(directory); });
  }

  // Python makes a Storage for each call, and its names say where they lead.
  std::string identity(const Name& name) override {
    const std::string& text = name.native();
    return text.find("://") != std::string::npos ? text : c10::str(storage_.get(), " ", text);
  }

 private:
  std::shared_ptr<Storage> storage_;
};

}  // namespace

std::shared_ptr<Volume> volume_of(Storage* storage) {
  auto* const volume = dynamic_cast<Volume*>(storage != nullptr ? storage : &local_storage());
  if (volume == nullptr) return std::make_shared<ForeignVolume>(storage);
  return {volume->weak_from_this().lock(), volume};
}

std::optional<std::uint64_t> Volume::file_size(const Name& name) {
  const std::shared_ptr<Input> file = input_if_there(name, nullptr);
  return file ? std::optional(file->size()) : std::nullopt;
}

bool Volume::is_directory(const Name& name, Links /*links*/) {
  return !children(name).empty() && !is_taken(name);
}

Volume::Children Volume::children(const Name& directory) {
  Children found;
  for (std::string name : list(directory)) {
    const bool has_more = name.ends_with('/');
    if (has_more) name.pop_back();
    // An object hides a directory of its name, as in input().
    if (!name.empty() && (!has_more || !found.contains(name))) found[name] = has_more;
  }
  return found;
}

std::shared_ptr<Input> Volume::input(const Name& name) {
  std::shared_ptr<Input> file = input_if_there(name, nullptr);
  if (!file && children(name).empty()) fail(Code::io, "it does not exist");
  return file;
}

std::shared_ptr<Input> Volume::input_if_there(const Name& name,
                                              const std::shared_ptr<OpenFiles>& /*pool*/) {
  std::shared_ptr<Source> source = open(name);
  return source ? remote_input(std::move(source)) : nullptr;
}

std::unique_ptr<Output> Volume::output(const Name& name, std::uint64_t size, Sized sized,
                                       FileRole role) {
  std::unique_ptr<Output> file = remote_output(*this, name, size, sized);
  // A store would take the object, which would hide the files below its name until it is removed.
  if (file && role == FileRole::whole && !is_taken(name) && !children(name).empty())
    fail(Code::io, "it is a directory");
  return file;
}

void Volume::make_directory(const Name& name) {
  if (is_taken(name)) fail(Code::io, name.string(), " is not a directory");
}

bool Volume::move(const Name& /*from*/, const Name& /*to*/) {
  fail(Code::unsupported, "this storage cannot rename");
}

}  // namespace optstate::detail
