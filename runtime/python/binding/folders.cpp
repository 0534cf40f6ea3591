#include "python/binding/folders.hpp"

#include <pybind11/stl.h>

#include "formats/folder/file_list.hpp"
#include "formats/layouts/python_layout.hpp"
#include "pipeline/load/load.hpp"
#include "pipeline/save/save.hpp"
#include "python/binding/options.hpp"
#include "python/binding/paths.hpp"
#include "python/binding/run.hpp"
#include "sharding/folder_save.hpp"
#include "state/failure.hpp"

namespace optstate::python {
namespace {

namespace fs = std::filesystem;
using detail::FolderSave;
using detail::Meeting;
using detail::NameSet;

py::list gather_notes(Meeting& meeting, const std::string& note) {
  Meeting::Notes notes;
  watching_signals([&] { notes = meeting.gather(note); });
  py::list found;
  for (const auto& each : notes) found.append(each ? py::object(py::bytes(*each)) : py::none());
  return found;
}

// What `write` raises stays as it is.
void publish_file(const fs::path& path, const py::function& write) {
  const auto saving = [&](const std::function<void()>& step) {
    watching_signals([&] { detail::naming_action("cannot save " + path.string(), step); });
  };
  const detail::Location folder(fs::absolute(path).parent_path());
  std::optional<detail::StagingFolder> staging;
  saving([&] { staging.emplace(folder, path.filename()); });
  write(staging.value().location().path() / path.filename());
  saving([&] { staging.value().publish_each({path.filename()}, folder); });
}

// Each vanishes in one step, so that a kill leaves no half of a checkpoint.
void discard_folders(const std::vector<fs::path>& folders, const fs::path& home) {
  detail::naming_action("cannot remove an old checkpoint", [&] {
    const detail::StagingFolder trash(fs::absolute(home), "deleting");
    for (const fs::path& folder : folders)
      detail::move_files({folder.filename()}, folder.parent_path(), trash.location());
  });
}

// A framework keeps these trees in files of its own.
py::object capture_tree(py::handle run) {
  const Value tree = PythonRun(run).call([](detail::Run whole) {
    whole.begin(nullptr);
    return detail::root_of(detail::capture_all(whole, {}));
  });
  return object_of(tree, {});
}

py::object load_tree(const std::string& label, py::handle tree, py::handle run,
                     const py::dict& keywords, detail::Selection selection) {
  const auto options = options_from<LoadOptions>(keywords, py::none());
  const std::string action = "cannot load " + label;
  Value value;
  detail::naming_action(action, [&] { value = value_of(tree, {}); });
  return python_report(PythonRun(run).call([&](const detail::Run& whole) {
    return detail::load_document(
        action, [&] { return detail::document_of(value); }, whole, selection, options);
  }));
}

void list_files(const fs::path& folder, const NameSet& names, const NameSet& self_checked) {
  watching_signals([&] {
    detail::naming_action("cannot save " + folder.string(), [&] {
      const detail::Location place(folder);
      for (const std::string& name : names) (place / name).sync_file();
      (place / detail::kFileList).replace(detail::file_list_of(place, names, self_checked));
    });
  });
}

}  // namespace

void bind_folders(py::module_& module) {
  py::class_<Meeting>(module, "Meeting", py::module_local())
      .def(py::init([](const Ranks* ranks, const fs::path& name, int leader, bool all_come) {
        return Meeting(ranks, name, leader,
                       all_come ? std::nullopt : std::optional(detail::kPatience));
      }))
      .def("gather", gather_notes)
      .def("announce",
           [](const Meeting& meeting, bool has_succeeded) {
             watching_signals([&] { meeting.announce(has_succeeded); });
           })
      .def("await_leader",
           [](const Meeting& meeting) { watching_signals([&] { meeting.await_leader(); }); });
  py::class_<FolderSave>(module, "FolderSave", py::module_local())
      .def(py::init<const fs::path&, const fs::path&, const fs::path&, Meeting>())
      .def_property_readonly("staged", &FolderSave::staged)
      .def_property_readonly("is_leader", &FolderSave::is_leader)
      .def_property_readonly("is_finished", &FolderSave::is_finished)
      .def("finish",
           [](FolderSave& save, const NameSet& self_checked) {
             watching_signals([&] { save.finish(self_checked); });
           })
      .def("close", [](FolderSave& save) { raising_later([&] { save.close(); }); });
  module.def("require_intact", [](const fs::path& folder, const NameSet& unneeded) {
    watching_signals([&] { detail::require_intact_folder(folder, unneeded); });
  });
  module.def("capture_tree", capture_tree);
  module.def("load_tree", load_tree);
  module.def("list_files", list_files);
  module.def("publish_file", publish_file);
  module.def("discard_folders", discard_folders, py::call_guard<py::gil_scoped_release>());
}

}  // namespace optstate::python
