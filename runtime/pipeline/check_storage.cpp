// The conformance test for a user's Storage.
#include <ATen/ops/arange.h>

#include <algorithm>

#include "optstate/read_write.hpp"
#include "optstate/storage.hpp"
#include "storage/foreign_call.hpp"

namespace optstate {
namespace detail {
namespace {

// No run of it repeats at a part's distance, and `seed` changes every byte.
std::string patterned(std::uint64_t size, unsigned seed) {
  std::string bytes(size, '\0');
  for (std::uint64_t i = 0; i < size; ++i) bytes[i] = static_cast<char>((i % 251) + seed);
  return bytes;
}

void expect(bool holds, const char* otherwise) {
  if (!holds) fail(Code::bad_value, otherwise);
}

class StorageCheck {
 public:
  StorageCheck(Storage& storage, std::string directory)
      : storage_(storage), directory_(std::move(directory)) {}

  void absence() {
    expect(storage_.open(name("none")) == nullptr, "open() gives a source for a missing object");
    expect(storage_.list(name("none")).empty(), "list() gives names in a missing directory");
    storage_.remove(name("none"));
  }

  void sizes() {
    const std::uint64_t part = storage_.create(name("a"), 1)->part_size();
    for (const std::uint64_t size : {std::uint64_t{0}, std::uint64_t{1}, part, (2 * part) + 3}) {
      const std::string bytes = patterned(size, size % 7);
      filled("a", bytes)->publish();
      expect(contents("a") == bytes, "an object does not have the bytes that were written");
    }
    const std::string bytes = patterned((2 * part) + 3, ((2 * part) + 3) % 7);
    expect(range(*storage_.open(name("a")), part - 1, 3) == bytes.substr(part - 1, 3),
           "a read at an offset gives other bytes");
  }

  void publishing() {
    filled("a", "old")->publish();
    for (const char* each : {"a", "b"}) {
      std::unique_ptr<Sink> sink = filled(each, "newer");
      expect(contents("a") == "old" && !storage_.open(name("b")) && listed("") == Names{"a"},
             "an object is visible before publish()");
      sink.reset();
      expect(contents("a") == "old" && !storage_.open(name("b")) && listed("") == Names{"a"},
             "a sink that was not published leaves a trace");
    }
  }

  void versions() {
    const std::string old = patterned(1000, 1);
    filled("a", old)->publish();
    const std::shared_ptr<Source> source = storage_.open(name("a"));
    filled("a", patterned(1000, 2))->publish();
    expect(contents("a") == patterned(1000, 2), "open() gives a replaced object's old bytes");
    std::string seen = old;
    try {
      const std::string bytes = range(*source, 0, old.size());
      source->require_unchanged();
      seen = bytes;
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): that is allowed.
    }
    expect(seen == old, "a source gives the bytes of an object that replaced its own");
  }

  void listing() {
    for (const char* each : {"d/x", "d/e/y", "d/e/z", "d2"}) filled(each, "1")->publish();
    expect(listed("/d") == Names{"e/", "x"}, "list() does not give each next segment once");
    storage_.remove(name("d/x"));
    expect(listed("/d") == Names{"e/"} && !storage_.open(name("d/x")), "a removed object stays");
    expect(storage_.open(name("d")) == nullptr, "open() gives a source for a directory");
    for (const char* each : {"d/", "d2/"}) storage_.remove(name(each));
    expect(storage_.open(name("d/e/y")) && storage_.open(name("d2")),
           "removing a directory removes an object");
  }

  void locking() {
    std::shared_ptr<void> held = storage_.lock(name("locked"));
    if (held == nullptr) return;
    bool is_refused = false;
    try {
      storage_.lock(name("locked"));
    } catch (const Error& error) {
      is_refused = error.code() == Code::busy;
    }
    expect(is_refused, "a second lock() does not throw Code::busy");
    held.reset();
    storage_.lock(name("locked"));
  }

  void formats() {
    const Value tree = Map{{"step", 3}, {"weights", at::arange(3'000'000, at::kInt)}};
    for (const FileFormat format :
         {FileFormat::optstate, FileFormat::torch, FileFormat::safetensors, FileFormat::dcp}) {
      const std::string path = name(c10::str("format-", static_cast<int>(format)));
      write(path, tree, {.format = format, .storage = &storage_});
      expect(read(path, {.storage = &storage_}) == tree, "a checkpoint does not read back");
    }
    write(name("compressed"), tree, {.storage = &storage_, .compress = true});
    expect(read(name("compressed"), {.storage = &storage_}) == tree,
           "a compressed checkpoint does not read back");
  }

  // Its index is replaced, and only then is its old part removed.
  void replacing() {
    const std::string path = name("set");
    for (const int version : {1, 2}) {
      const Value tree = Map{{"version", version}};
      write(path, tree, {.format = FileFormat::dcp, .storage = &storage_});
      expect(read(path, {.storage = &storage_}) == tree && listed("/set").size() == 2,
             "a checkpoint of several files is not replaced");
    }
  }

  void remove_all(const std::string& directory) {
    for (const std::string& child : storage_.list(directory)) {
      const std::string whole = c10::str(directory, "/", child);
      if (child.ends_with('/')) remove_all(whole.substr(0, whole.size() - 1));
      storage_.remove(whole);
    }
  }

 private:
  using Names = std::vector<std::string>;

  std::string name(const std::string& child) const { return directory_ + "/" + child; }

  Names listed(const std::string& suffix) const {
    Names names = storage_.list(directory_ + suffix);
    std::ranges::sort(names);
    return names;
  }

  // Where the sink allows it, the parts come last first.
  std::unique_ptr<Sink> filled(const std::string& child, const std::string& bytes) const {
    std::unique_ptr<Sink> sink = storage_.create(name(child), bytes.size());
    const std::uint64_t part = sink->part_size();
    expect(part > 0, "part_size() is zero");
    const std::uint64_t count = (bytes.size() + part - 1) / part;
    for (std::uint64_t i = 0; i < count; ++i) {
      const std::uint64_t offset = (sink->is_sequential() ? i : count - 1 - i) * part;
      sink->write(offset, std::as_bytes(std::span(std::string_view(bytes).substr(offset, part))));
    }
    return sink;
  }

  static std::string range(const Source& source, std::uint64_t offset, std::uint64_t size) {
    std::string bytes(size, '\0');
    if (size > 0) source.read(offset, std::as_writable_bytes(std::span(bytes)));
    return bytes;
  }

  std::string contents(const std::string& child) const {
    const std::shared_ptr<Source> source = storage_.open(name(child));
    expect(source != nullptr, "open() does not find a published object");
    return range(*source, 0, source->size());
  }

  Storage& storage_;
  std::string directory_;
};

}  // namespace
}  // namespace detail

void check_storage(Storage& storage, const std::string& directory) {
  using detail::StorageCheck;
  using Topic = std::pair<const char*, void (StorageCheck::*)()>;
  detail::naming_action("the storage fails its check in " + directory, [&] {
    if (!detail::asking_storage([&] { return storage.list(directory).empty(); }))
      detail::fail(
          Code::usage,
          "the directory is not empty; give a new one, since the check writes and deletes there");
    StorageCheck check(storage, directory);
    Problems problems;
    for (const Topic& topic :
         {Topic{"absence", &StorageCheck::absence}, Topic{"sizes", &StorageCheck::sizes},
          Topic{"publishing", &StorageCheck::publishing},
          Topic{"versions", &StorageCheck::versions}, Topic{"listing", &StorageCheck::listing},
          Topic{"locking", &StorageCheck::locking}, Topic{"formats", &StorageCheck::formats},
          Topic{"replacing", &StorageCheck::replacing}}) {
      detail::collect_problems(topic.first, problems,
                               [&] { detail::asking_storage([&] { (check.*topic.second)(); }); });
    }
    detail::collect_problems("removing", problems,
                             [&] { detail::asking_storage([&] { check.remove_all(directory); }); });
    if (!problems.empty()) throw Error("", std::move(problems));
  });
}

}  // namespace optstate
