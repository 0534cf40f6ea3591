#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <set>

#include "optstate/storage.hpp"
#include "state/failure.hpp"

namespace optstate {
namespace {

class MemoryObject final : public Source {
 public:
  explicit MemoryObject(std::uint64_t size) : bytes(size) {}

  std::uint64_t size() const override { return bytes.size(); }
  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    std::copy_n(bytes.data() + offset, out.size(), out.data());
  }

  std::vector<std::byte> bytes;
};

// Sinks share it, so they may outlive the storage.
struct MemoryContents {
  std::mutex mutex;
  std::map<std::string, std::shared_ptr<Source>> objects;
  std::map<std::string, std::weak_ptr<void>> locks;
};

class MemorySink final : public Sink {
 public:
  MemorySink(std::shared_ptr<MemoryContents> contents, std::string name, std::uint64_t size)
      : contents_(std::move(contents)),
        name_(std::move(name)),
        object_(std::make_shared<MemoryObject>(size)) {}

  std::uint64_t part_size() const override { return std::uint64_t{1} << 20U; }
  void write(std::uint64_t offset, std::span<const std::byte> part) override {
    std::copy_n(part.data(), part.size(), object_->bytes.data() + offset);
    written_ += part.size();
  }
  void publish() override {
    object_->bytes.resize(written_);
    object_->bytes.shrink_to_fit();
    const std::scoped_lock guard(contents_->mutex);
    contents_->objects[name_] = object_;
  }

 private:
  std::shared_ptr<MemoryContents> contents_;
  std::string name_;
  std::shared_ptr<MemoryObject> object_;
  std::atomic<std::uint64_t> written_ = 0;
};

class MemoryStorage final : public Storage {
 public:
  std::shared_ptr<Source> open(const std::string& name) override {
    const std::scoped_lock guard(contents_->mutex);
    const auto found = contents_->objects.find(name);
    return found == contents_->objects.end() ? nullptr : found->second;
  }

  std::unique_ptr<Sink> create(const std::string& name, std::uint64_t size) override {
    return std::make_unique<MemorySink>(contents_, name, size);
  }
  std::unique_ptr<Sink> create_up_to(const std::string& name, std::uint64_t most) override {
    return create(name, most);
  }

  std::vector<std::string> list(const std::string& directory) override {
    const std::string prefix = directory + "/";
    std::set<std::string> segments;
    const std::scoped_lock guard(contents_->mutex);
    for (auto each = contents_->objects.lower_bound(prefix);
         each != contents_->objects.end() && each->first.starts_with(prefix); ++each) {
      const std::string rest = each->first.substr(prefix.size());
      const std::size_t slash = rest.find('/');
      segments.insert(slash == std::string::npos ? rest : rest.substr(0, slash + 1));
    }
    return {segments.begin(), segments.end()};
  }

  void remove(const std::string& name) override {
    const std::scoped_lock guard(contents_->mutex);
    contents_->objects.erase(name);
  }

  std::shared_ptr<void> lock(const std::string& directory) override {
    const std::scoped_lock guard(contents_->mutex);
    std::erase_if(contents_->locks, [](const auto& each) { return each.second.expired(); });
    auto token = std::make_shared<char>();
    if (!contents_->locks.emplace(directory, token).second)
      detail::fail(Code::busy, "it has another writer; a directory takes one at a time");
    return token;
  }

 private:
  std::shared_ptr<MemoryContents> contents_ = std::make_shared<MemoryContents>();
};

}  // namespace

std::shared_ptr<Storage> memory_storage() { return std::make_shared<MemoryStorage>(); }

}  // namespace optstate
