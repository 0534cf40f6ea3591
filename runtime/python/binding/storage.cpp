#include "python/binding/storage.hpp"

#include <pybind11/stl.h>

#include "python/binding/paths.hpp"
#include "python/binding/results.hpp"
#include "state/interruption.hpp"

namespace optstate::python {
namespace {

// For a destructor. A failure to tidy up must not hide the call's own outcome.
void call_quietly(const py::object& object, const char* method) noexcept {
  try {
    const detail::Uninterruptible to_its_end;
    asking_python([&] { object.attr(method)(); });
  } catch (const detail::Interrupted&) {
    detail::put_off_interruption();
  } catch (...) {  // NOLINT(bugprone-empty-catch)
  }
}

class PythonSource final : public Source {
 public:
  explicit PythonSource(const py::object& source)
      : source_(share(source)), size_(source.attr("size").cast<std::uint64_t>()) {}

  std::uint64_t size() const override { return size_; }
  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    asking_python([&] {
      source_->attr("read")(offset, py::memoryview::from_memory(out.data(), std::ssize(out)));
    });
  }
  void require_unchanged() const override {
    asking_python([&] { source_->attr("require_unchanged")(); });
  }

 private:
  Shared source_;
  std::uint64_t size_;
};

class PythonSink final : public Sink {
 public:
  explicit PythonSink(const py::object& sink)
      : sink_(share(sink)),
        part_size_(sink.attr("part_size").cast<std::uint64_t>()),
        is_sequential_(sink.attr("is_sequential").cast<bool>()) {}
  PythonSink(const PythonSink&) = delete;
  PythonSink& operator=(const PythonSink&) = delete;
  ~PythonSink() override {
    if (!is_published_) call_quietly(*sink_, "discard");
  }

  std::uint64_t part_size() const override { return part_size_; }
  bool is_sequential() const override { return is_sequential_; }
  bool confirms_itself() const override {
    return asking_python([&] { return sink_->attr("confirms_itself").cast<bool>(); });
  }
  void write(std::uint64_t offset, std::span<const std::byte> part) override {
    asking_python([&] {
      sink_->attr("write")(offset, py::memoryview::from_memory(part.data(), std::ssize(part)));
    });
  }
  void publish() override {
    asking_python([&] { sink_->attr("publish")(); });
    is_published_ = true;
  }

 private:
  Shared sink_;
  std::uint64_t part_size_;
  bool is_sequential_;
  bool is_published_ = false;
};

class PythonStorage final : public Storage {
 public:
  explicit PythonStorage(const py::object& storage) : storage_(share(storage)) {}

  std::shared_ptr<Source> open(const std::string& name) override {
    return asking_python([&]() -> std::shared_ptr<Source> {
      const py::object source = storage_->attr("open")(name);
      return source.is_none() ? nullptr : std::make_shared<PythonSource>(source);
    });
  }
  std::unique_ptr<Sink> create(const std::string& name, std::uint64_t size) override {
    return asking_python(
        [&] { return std::make_unique<PythonSink>(storage_->attr("create")(name, size)); });
  }
  std::unique_ptr<Sink> create_up_to(const std::string& name, std::uint64_t most) override {
    const bool may_end_early = asking_python([&] {
      return py::getattr(*storage_, "objects_may_end_early", py::bool_(false)).cast<bool>();
    });
    return may_end_early ? create(name, most) : nullptr;
  }
  std::vector<std::string> list(const std::string& directory) override {
    return asking_python(
        [&] { return storage_->attr("list")(directory).cast<std::vector<std::string>>(); });
  }
  void remove(const std::string& name) override {
    asking_python([&] { storage_->attr("remove")(name); });
  }
  std::shared_ptr<void> lock(const std::string& directory) override {
    return asking_python([&]() -> std::shared_ptr<void> {
      const py::object held = storage_->attr("lock")(directory);
      if (held.is_none()) return nullptr;
      const Shared kept = share(held);
      return {kept.get(), [kept](void*) { call_quietly(*kept, "release"); }};
    });
  }

 private:
  Shared storage_;
};

bool should_stop() {
  try {
    detail::poll_interruption(detail::Activity::waiting);
    return false;
  } catch (...) {
    detail::put_off_interruption();
    return true;
  }
}

}  // namespace

std::shared_ptr<Storage> storage_of(const py::object& storage) {
  return storage.is_none() ? nullptr : std::make_shared<PythonStorage>(storage);
}

void bind_storage(py::module_& module) {
  module.def("check_storage", [](const py::object& storage, const std::string& directory) {
    const std::shared_ptr<Storage> checked = std::make_shared<PythonStorage>(storage);
    watching_signals([&] { check_storage(*checked, directory); });
  });
  module.def("should_stop", should_stop);
}

}  // namespace optstate::python
