// optstate._core. The package's Python files are its only callers; _core.pyi has its types.
#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "formats/layouts/python_layout.hpp"
#include "optstate/ranks.hpp"
#include "optstate/read_write.hpp"
#include "pipeline/load/load.hpp"
#include "pipeline/rehearsal.hpp"
#include "pipeline/rotation/rotation.hpp"
#include "pipeline/save/background_save.hpp"
#include "pipeline/save/save.hpp"
#include "python/binding/folders.hpp"
#include "python/binding/options.hpp"
#include "python/binding/participants.hpp"
#include "python/binding/results.hpp"
#include "python/binding/schemas.hpp"
#include "python/binding/storage.hpp"
#include "schema/flat.hpp"
#include "sharding/collective.hpp"
#include "sharding/fingerprint.hpp"
#include "state/interruption.hpp"

namespace optstate::python {
namespace {

namespace fs = std::filesystem;
using Adapters = std::vector<std::pair<std::string, py::object>>;

// As watching_signals(), with a result.
template <class Action>
auto without_gil(const Action& action) {
  if constexpr (std::is_void_v<decltype(action())>) {
    watching_signals(action);
  } else {
    // If a signal is raised after all, the result is dropped here, which may wait for a thread.
    std::optional<decltype(action())> result;
    try {
      watching_signals([&] { result.emplace(action()); });
    } catch (...) {
      raising_later([&] { result.reset(); });
      throw;
    }
    return std::move(result).value();
  }
}

// Several threads may raise one failure, which pybind11's own translation cannot.
template <class T>
void wait_for(T& waited) {
  try {
    watching_signals([&] { waited.wait(); });
  } catch (const py::error_already_set&) {
    throw detail::Interrupted{std::current_exception()};
  }
}

// Gives `action` the adapters as members, and runs it without the GIL.
template <class Action>
auto with_members(const Adapters& adapters, const Action& action) {
  std::vector<std::unique_ptr<detail::Participant>> owned;
  std::vector<detail::Member> members;
  for (const auto& [name, adapter] : adapters) {
    const auto role = py::cast<std::string>(adapter.attr("role"));
    owned.push_back(role == "optimizer" ? optimizer_participant(adapter)
                                        : (role == "module" ? module_participant(adapter)
                                                            : stateful_participant(adapter)));
    members.push_back({name, owned.back().get()});
  }
  return without_gil([&] { return action(members); });
}

// These wait for a thread that may need the GIL.
template <class T>
struct DeleteWithoutGil {
  void operator()(T* object) const {
    raising_later([&] { delete object; });
  }
};
template <class T>
using Waiting = std::unique_ptr<T, DeleteWithoutGil<T>>;

void bind_ranks(py::module_& module) {
  py::class_<Ranks>(module, "Ranks", py::module_local())
      .def(py::init([](const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                       std::chrono::milliseconds timeout) {
        return without_gil([&] { return Ranks(store, rank, size, timeout); });
      }))
      .def("fail_together",
           [](const Ranks& ranks, const std::string& message) {
             watching_signals([&] {
               detail::check_together(&ranks, [&] { detail::fail(Code::usage, message); });
             });
           })
      .def("copy", [](const Ranks& ranks) { return ranks; })
      .def("declare", [](Ranks& ranks, py::handle local, std::vector<std::int64_t> shape,
                         std::vector<std::int64_t> offsets, std::string name) {
        ranks.declare(tensor_of(local), {std::move(shape), std::move(offsets), std::move(name)});
      });
}

void bind_files(py::module_& module) {
  py::class_<SaveHandle, Waiting<SaveHandle>>(module, "SaveHandle", py::module_local())
      .def("wait", wait_for<SaveHandle>)
      .def("done", &SaveHandle::done)
      .def("cancel", &SaveHandle::cancel);
  module.def("finish_background_saves", [] { watching_signals(detail::finish_background_saves); });
  module.def("finish_overlapped_copies",
             [] { watching_signals(detail::finish_overlapped_copies); });
  module.def("is_from_signal", is_from_signal);
  module.def("release_snapshot_memory", release_snapshot_memory,
             "Frees the memory that background saves keep for the next one's copy.");
  module.def("save", [](const fs::path& path, const Adapters& adapters,
                        const SaveOptions& options) {
    with_members(adapters, [&](const auto& members) { detail::save_file(path, members, options); });
  });
  module.def("save_async",
             [](const fs::path& path, const Adapters& adapters, const SaveOptions& options) {
               return with_members(adapters, [&](const auto& members) {
                 return detail::save_file_async(path, members, options);
               });
             });
  module.def("load", [](const fs::path& path, const Adapters& adapters, bool whole,
                        const LoadOptions& options) {
    using enum detail::Selection;
    const bool is_lone = adapters.size() == 1 && adapters.front().first == detail::kRootEntry;
    const detail::Selection selection =
        is_lone ? lone_optimizer : (whole ? all_entries : some_entries);
    return python_report(with_members(adapters, [&](const auto& members) {
      return detail::load_file(path, members, selection, options);
    }));
  });
  module.def("load_tree", [](const std::string& label, py::handle tree, const Adapters& adapters,
                             const LoadOptions& options) {
    const std::string action = "cannot load " + label;
    Value value;
    detail::naming_action(action, [&] { value = value_of(tree, {}); });
    return python_report(with_members(adapters, [&](const auto& members) {
      return detail::load_document(
          action, [&] { return detail::document_of(value); }, members,
          detail::Selection::lone_optimizer, options);
    }));
  });
  module.def("read", [](const fs::path& path, const ReadOptions& options) {
    const Value tree = without_gil([&] { return read(path, options); });
    py::object result;
    detail::naming_action("cannot read " + path.string(), [&] { result = object_of(tree, {}); });
    return result;
  });
  module.def("write", [](const fs::path& path, py::handle tree, const WriteOptions& options) {
    Value value;
    detail::naming_action("cannot save " + path.string(),
                          [&] { value = value_of(tree, {}, Subclasses::whole); });
    watching_signals([&] { write(path, value, options); });
  });
}

void bind_rotation(py::module_& module) {
  using detail::Rotation;
  py::class_<Rotation, Waiting<Rotation>>(module, "Rotation", py::module_local())
      .def(
          py::init([](const fs::path& path, std::int64_t keep_last, std::int64_t keep_every,
                      bool read_only, const Ranks* ranks, std::int64_t keep_best,
                      const py::object& storage) {
            const std::shared_ptr<Storage> owned = storage_of(storage);
            const DirectoryOptions options{keep_last, keep_every, read_only,
                                           ranks,     keep_best,  owned.get()};
            return without_gil([&] { return std::make_unique<Rotation>(path, options); }).release();
          }),
          py::keep_alive<1, 6>())
      .def("resume",
           [](Rotation& rotation, const Adapters& adapters, const LoadOptions& options) {
             const Resumed resumed = with_members(
                 adapters, [&](const auto& members) { return rotation.resume(members, options); });
             py::dict skipped;
             for (const auto& [step, error] : resumed.skipped)
               skipped[py::int_(step)] = python_error(error);
             return py::make_tuple(resumed.step, python_report(resumed.report), skipped);
           })
      .def("save",
           [](Rotation& rotation, std::int64_t step, const Adapters& adapters,
              const SaveOptions& options, bool in_background) {
             with_members(adapters, [&](const auto& members) {
               rotation.save(step, members, options, in_background);
             });
           })
      .def("wait", wait_for<Rotation>)
      .def("steps",
           [](const Rotation& rotation) { return without_gil([&] { return rotation.steps(); }); })
      .def("scores",
           [](const Rotation& rotation) { return without_gil([&] { return rotation.scores(); }); })
      // As bytes, since pathlib would make one slash of a URL's two.
      .def("path_of", [](const Rotation& rotation, std::int64_t step) {
        return py::bytes(rotation.path_of(step));
      });
}

void bind_flat_keys(py::module_& module) {
  using Keys = std::vector<std::string>;
  module.def("flatten",
             [](py::handle envelope, py::handle adapter, const Keys& option_keys, bool by_section) {
               detail::StateTable state =
                   detail::from_python(value_of(envelope, {}, Subclasses::keep).as<Map>());
               const Schema schema = schema_of_adapter(adapter, option_keys);
               state.kind = schema.kind();
               py::dict out;
               for (const auto& [key, value] : detail::flatten_table(
                        state, schema, by_section ? FlatLayout::by_section : FlatLayout::by_param))
                 out[py::str(key)] = object_of(value, detail::Trail(key));
               return out;
             });
  // Returns the named state, once a dry run has shown that it fits the optimizer.
  module.def("unflatten",
             [](const py::dict& keys, const py::object& adapter, const Keys& option_keys) {
               const Schema schema = schema_of_adapter(adapter, option_keys);
               const auto state_with = [&](Subclasses tensors) {
                 Flat flat;
                 for (const auto& [key, value] : keys)
                   flat.insert(py::str(key), value_of(value, {}, tensors));
                 return detail::unflatten_table(flat, schema);
               };
               detail::Document local{{detail::kRootEntry, state_with(Subclasses::unwrap)}};
               with_members({{detail::kRootEntry, adapter}}, [&](const auto& members) {
                 detail::load_document("cannot unflatten", [&] { return local; }, members,
                                       detail::Selection::lone_optimizer,
                                       {.dry_run = true, .allow_casts = true});
               });
               return object_of(detail::to_python(state_with(Subclasses::keep)), {});
             });
}

// `run` is a _Rehearsed from _rehearse.py.
class PythonRun final : public detail::Rehearsed {
 public:
  explicit PythonRun(py::object run) : run_(std::move(run)) {}

  void step() override { run_.attr("step")(); }
  void save(const fs::path& path) override { run_.attr("save")(path); }
  void load(const fs::path& path) override { run_.attr("load")(path); }
  detail::Digests state() override {
    return with_members(run_.attr("adapters")().cast<Adapters>(), detail::digests_of);
  }
  detail::Digests surroundings() override {
    detail::Digests digests;
    for (const auto& [name, digest] : run_.attr("surroundings")().cast<py::dict>())
      digests.insert(py::str(name), py::hash(digest));
    return digests;
  }

 private:
  py::object run_;
};

void bind_proofs(py::module_& module) {
  module.def("fingerprint", [](py::handle tensor) {
    return detail::fingerprints({value_of(tensor, {})}, 0).front();
  });
  module.def("validate", [](py::handle adapter) { optimizer_participant(adapter)->capture({}); });
  module.def("same_bits",
             [](py::handle a, py::handle b) { return value_of(a, {}) == value_of(b, {}); });
  module.def("rehearse", [](const py::function& build, int steps) {
    detail::rehearse_with([&](bool rewind) { return std::make_unique<PythonRun>(build(rewind)); },
                          steps);
  });
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const Error& error) {
      try {
        const py::object translated = python_error(error);
        py::set_error(py::type::of(translated), translated);
      } catch (py::error_already_set& from_signal) {
        from_signal.restore();
      }
    } catch (const detail::Interrupted& interrupted) {
      set_error(interrupted.cause);
    }
  });
  bind_schemas(module);
  bind_ranks(module);
  bind_options(module);
  bind_files(module);
  bind_rotation(module);
  bind_storage(module);
  bind_folders(module);
  bind_flat_keys(module);
  bind_proofs(module);
}

}  // namespace optstate::python
