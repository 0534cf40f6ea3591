// optstate._core. The package's Python files are its only callers; _core.pyi has its types.
#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "pipeline/attributes.hpp"
#include "pipeline/load/entry_options.hpp"
#include "pipeline/load/load.hpp"
#include "pipeline/read_tree.hpp"
#include "pipeline/rotation/rotation.hpp"
#include "pipeline/save/background_save.hpp"
#include "pipeline/save/export_run.hpp"
#include "pipeline/save/kept_plan.hpp"
#include "pipeline/save/save.hpp"
#include "pipeline/whole/gradients.hpp"
#include "python/binding/commands.hpp"
#include "python/binding/folders.hpp"
#include "python/binding/foreign.hpp"
#include "python/binding/options.hpp"
#include "python/binding/paths.hpp"
#include "python/binding/run.hpp"
#include "python/binding/schemas.hpp"
#include "python/binding/storage.hpp"
#include "state/interruption.hpp"

namespace optstate::python {
namespace {

namespace fs = std::filesystem;
using detail::Run;

// Several threads may raise one failure, which pybind11's own translation cannot.
template <class T, auto kWait = &T::wait>
auto wait_for(T& waited) {
  try {
    return without_gil([&] { return (waited.*kWait)(); });
  } catch (const py::error_already_set&) {
    throw detail::Interrupted{std::current_exception()};
  }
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
      .def(py::init([](py::handle given, int rank, int size, std::chrono::milliseconds timeout) {
        const c10::intrusive_ptr<c10d::Store> store = held_by<c10d::Store>(given);
        return without_gil([&] { return Ranks(store, rank, size, timeout); });
      }))
      .def("declare", [](Ranks& ranks, py::handle local, std::vector<std::int64_t> shape,
                         std::vector<std::int64_t> offsets, std::string name) {
        ranks.declare(tensor_of(local), {std::move(shape), std::move(offsets), std::move(name)});
      });
}

void bind_files(py::module_& module) {
  py::class_<SaveHandle, Waiting<SaveHandle>>(module, "SaveHandle", py::module_local())
      .def(py::init<>())
      .def("wait", [](SaveHandle& handle) { return python_report(wait_for(handle)); })
      .def("done", &SaveHandle::done)
      .def("cancel", &SaveHandle::cancel);
  module.def("finish_background_saves", [] { watching_signals(detail::finish_background_saves); });
  module.def("has_unreported_failures", detail::has_unreported_failures);
  module.def("finish_overlapped_copies",
             [] { watching_signals(detail::finish_overlapped_copies); });
  module.def("is_from_signal", is_from_signal);
  module.def("release_snapshot_memory", release_snapshot_memory,
             "Frees the memory that background saves keep for the next one's copy.");
  module.def("save", [](const fs::path& path, const py::object& storage, py::handle run,
                        const py::dict& keywords, bool in_background) {
    const auto options = options_from<SaveOptions>(keywords, storage);
    return PythonRun(run).call([&](const Run& whole) {
      if (in_background) return detail::save_file_async(path, whole, options);
      return detail::finished_save(
          std::make_shared<SaveReport>(detail::save_file(path, whole, options)));
    });
  });
  module.def("load", [](const fs::path& path, const py::object& storage, py::handle run,
                        const py::dict& keywords, detail::Selection selection) {
    const auto options = options_from<LoadOptions>(keywords, storage);
    return python_report(PythonRun(run).call(
        [&](const Run& whole) { return detail::load_file(path, whole, selection, options); }));
  });
  module.def("export", [](const fs::path& path, const py::object& storage, py::handle run,
                          const py::dict& keywords) {
    const auto settings = options_from<detail::ExportSettings>(keywords, storage);
    PythonRun(run).call([&](const Run& lone) {
      detail::export_run(path, lone, settings);
      return None();
    });
  });
  module.def("read", [](const fs::path& path, const py::object& storage, const py::dict& keywords) {
    const auto options = options_from<ReadOptions>(keywords, storage);
    Run lone{{}};
    lone.front_end.warn = [](const std::string& text) { with_gil([&] { package().warn(text); }); };
    const Value tree = without_gil([&] { return detail::read_tree(path, options, lone); });
    py::object result;
    detail::naming_action("cannot read " + path.string(), [&] { result = object_of(tree, {}); });
    return result;
  });
  module.def("write", [](const fs::path& path, const py::object& storage, py::handle tree,
                         const py::dict& keywords) {
    const auto options = options_from<WriteOptions>(keywords, storage);
    Value value;
    detail::naming_action("cannot save " + path.string(),
                          [&] { value = value_of(tree, {}, Subclasses::whole); });
    watching_signals([&] { write(path, value, options); });
  });
}

void bind_rotation(py::module_& module) {
  using detail::Rotation;
  py::class_<Rotation, Waiting<Rotation>>(module, "Rotation", py::module_local())
      .def(py::init([](const fs::path& path, const py::object& storage, const Ranks* ranks,
                       const py::function& make_backend, std::int64_t keep_last,
                       std::int64_t keep_every, std::int64_t keep_best, bool read_only,
                       const std::optional<fs::path>& local, std::optional<std::int64_t> replicas,
                       std::int64_t durable_every, std::int64_t every_steps, double every_seconds,
                       const std::vector<int>& on_signals, bool compress) {
             const std::shared_ptr<Storage> owned = storage_of(storage);
             const DirectoryOptions options{
                 keep_last,   keep_every,         read_only,  ranks,         keep_best,
                 owned.get(), local.value_or(""), replicas,   durable_every, nullptr,
                 every_steps, every_seconds,      on_signals, compress};
             const auto connect = [&](const std::string& word) {
               const py::gil_scoped_acquire gil;
               const py::object made = make_backend(word);
               const auto held = std::make_shared<c10::intrusive_ptr<c10d::Backend>>(
                   made.is_none() ? nullptr : held_by<c10d::Backend>(made));
               return std::shared_ptr<c10d::Backend>(held, held->get());
             };
             return without_gil([&] { return std::make_unique<Rotation>(path, options, connect); })
                 .release();
           }),
           py::keep_alive<1, 4>())
      .def("resume",
           [](Rotation& rotation, py::handle run, const py::dict& keywords) {
             const auto options = options_from<LoadOptions>(keywords, py::none());
             const Resumed resumed = PythonRun(run).call(
                 [&](const Run& whole) { return rotation.resume(whole, options); });
             py::dict skipped;
             for (const auto& [step, error] : resumed.skipped)
               skipped[py::int_(step)] = python_error(error);
             return py::make_tuple(resumed.step, python_report(resumed.report), skipped);
           })
      .def("save",
           [](Rotation& rotation, std::int64_t step, py::handle run, const py::dict& keywords,
              bool in_background) {
             const auto options = options_from<SaveOptions>(keywords, py::none());
             return python_report(PythonRun(run).call([&](const Run& whole) {
               return rotation.save(step, whole, options, in_background);
             }));
           })
      .def("totals",
           [](const Rotation& rotation) {
             const SaveTotals totals = without_gil([&] { return rotation.totals(); });
             return py::make_tuple(totals.bytes, totals.seconds, totals.seconds_blocked,
                                   totals.saves);
           })
      .def("remove", [](Rotation& rotation,
                        std::int64_t step) { without_gil([&] { rotation.remove(step); }); })
      .def("wait", wait_for<Rotation>)
      .def("close", wait_for<Rotation, &Rotation::close>)
      .def("abandon", &Rotation::abandon)
      .def("due", [](Rotation& rotation,
                     std::int64_t step) { return without_gil([&] { return rotation.due(step); }); })
      .def("preempted", &Rotation::is_preempted)
      .def("steps",
           [](const Rotation& rotation) { return without_gil([&] { return rotation.steps(); }); })
      .def("scores",
           [](const Rotation& rotation) { return without_gil([&] { return rotation.scores(); }); })
      // As bytes, since pathlib would make one slash of a URL's two.
      .def("path_of", [](const Rotation& rotation, std::int64_t step) {
        return py::bytes(rotation.path_of(step));
      });
}

void bind_protocol(py::module_& module) {
  py::enum_<detail::Role>(module, "Role", py::module_local())
      .value("module", detail::Role::module)
      .value("optimizer", detail::Role::optimizer)
      .value("state", detail::Role::state)
      .value("generator", detail::Role::generator);
  py::enum_<detail::Selection>(module, "Selection", py::module_local())
      .value("lone_optimizer", detail::Selection::lone_optimizer)
      .value("some_entries", detail::Selection::some_entries)
      .value("all_entries", detail::Selection::all_entries);
  using detail::KeptPlan;
  py::class_<KeptPlan, std::shared_ptr<KeptPlan>>(module, "KeptPlan", py::module_local())
      .def(py::init<>())
      .def("__reduce__",  // A copy of a Checkpoint starts afresh.
           [](py::handle self) { return py::make_tuple(py::type::of(self), py::tuple()); })
      .def_property_readonly("reuses", &KeptPlan::reuses);
  module.def("number_objects", number_objects);
  module.def("check_entry_options", [](const std::string& name, const py::dict& keywords) {
    const auto options = options_from<LoadOptions>(keywords, py::none());
    detail::naming_action("cannot add '" + name + "'",
                          [&] { detail::require_entry_options(options); });
  });
  module.def("mark_used_gradients", [](const py::iterable& groups) {
    for (const py::handle group : groups) {
      for (const py::handle param : group["params"]) {
        if (THPVariable_Check(param.ptr()))
          detail::mark_gradient_as_used(THPVariable_Unpack(param.ptr()));
      }
    }
  });
  module.add_object("ATTRIBUTES_KEY", py::str(detail::kAttributesKey));
  module.def("connect", [](py::object error, py::object problem, py::object report,
                           py::object save_report, py::object saved, py::object warn,
                           py::object describe, py::object rebuild) {
    package() = {std::move(error), std::move(problem), std::move(report),   std::move(save_report),
                 std::move(saved), std::move(warn),    std::move(describe), std::move(rebuild)};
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
    } catch (const PythonFailure& failure) {
      set_error(failure.cause);
    } catch (const detail::Interrupted& interrupted) {
      set_error(interrupted.cause);
    }
  });
  bind_schemas(module);
  bind_ranks(module);
  bind_files(module);
  bind_rotation(module);
  bind_storage(module);
  bind_commands(module);
  bind_folders(module);
  bind_protocol(module);
  bind_tools(module);
}

}  // namespace optstate::python
