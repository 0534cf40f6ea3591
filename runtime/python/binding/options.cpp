#include "python/binding/options.hpp"

#include <pybind11/stl.h>

#include "optstate/ranks.hpp"
#include "optstate/read_write.hpp"
#include "python/binding/storage.hpp"

namespace optstate::python {
namespace {

template <class Options>
void set_progress(Options& options, const py::object& callback) {
  if (callback.is_none()) return;
  options.progress = [report = share(py::function(callback))](std::uint64_t done,
                                                              std::uint64_t total) {
    return with_gil([&] { return (*report)(done, total).ptr() != Py_False; });
  };
}

}  // namespace

void bind_options(py::module_& module) {
  py::enum_<LoadMode>(module, "LoadMode", py::module_local())
      .value("automatic", LoadMode::automatic)
      .value("direct", LoadMode::direct)
      .value("map", LoadMode::map)
      .value("in_place", LoadMode::in_place);
  py::enum_<OptionPolicy>(module, "OptionPolicy", py::module_local())
      .value("take_saved", OptionPolicy::take_saved)
      .value("keep_live", OptionPolicy::keep_live)
      .value("require_equal", OptionPolicy::require_equal);
  py::enum_<FileFormat>(module, "FileFormat", py::module_local())
      .value("automatic", FileFormat::automatic)
      .value("optstate", FileFormat::optstate)
      .value("torch", FileFormat::torch)
      .value("safetensors", FileFormat::safetensors)
      .value("dcp", FileFormat::dcp);
  py::class_<LoadOptions>(module, "LoadOptions", py::module_local(), py::dynamic_attr())
      .def(py::init())
      .def("add_policy", [](LoadOptions& options, std::string key,
                            OptionPolicy policy) { options.policies[std::move(key)] = policy; })
      .def("add_shape_policy",
           [](LoadOptions& options, std::string name, OptionPolicy policy) {
             options.shape_policies[std::move(name)] = policy;
           })
      .def("add_rename",
           [](LoadOptions& options, std::string from, std::string to, bool anywhere,
              bool has_wildcards) {
             options.renames.push_back(anywhere
                                           ? Rename::drop(std::move(from))
                                           : (has_wildcards ? Rename::pattern : Rename::prefix)(
                                                 std::move(from), std::move(to)));
           })
      .def_readwrite("default_shape_policy", &LoadOptions::default_shape_policy)
      .def_readwrite("mode", &LoadOptions::mode)
      .def_readwrite("verify_payload", &LoadOptions::verify_payload)
      .def_readwrite("dry_run", &LoadOptions::dry_run)
      .def_readwrite("allow_missing", &LoadOptions::allow_missing)
      .def_readwrite("allow_unexpected", &LoadOptions::allow_unexpected)
      .def_readwrite("allow_regrouping", &LoadOptions::allow_regrouping)
      .def_readwrite("allow_casts", &LoadOptions::allow_casts)
      .def_readwrite("allow_first_rank_values", &LoadOptions::allow_first_rank_values)
      .def_readwrite("require_same_fields", &LoadOptions::require_same_fields)
      .def_readwrite("default_policy", &LoadOptions::default_policy)
      .def_readwrite("key", &LoadOptions::key)
      .def_readwrite("names", &LoadOptions::names)
      .def_readwrite("by_position", &LoadOptions::by_position)
      .def_readwrite("max_threads", &LoadOptions::max_threads)
      .def_property("progress", nullptr, set_progress<LoadOptions>)
      .def_readwrite("step", &LoadOptions::step)
      .def_property("storage", nullptr, set_storage<LoadOptions>)
      .def_readwrite("ranks", &LoadOptions::ranks);
  py::class_<SaveOptions>(module, "SaveOptions", py::module_local(), py::dynamic_attr())
      .def(py::init())
      .def_readwrite("format", &SaveOptions::format)
      .def_readwrite("groups", &SaveOptions::groups)
      .def_readwrite("max_threads", &SaveOptions::max_threads)
      .def_readwrite("overlap", &SaveOptions::overlap)
      .def_readwrite("allow_replica_drift", &SaveOptions::allow_replica_drift)
      .def_property("progress", nullptr, set_progress<SaveOptions>)
      .def_readwrite("score", &SaveOptions::score)
      .def_property("storage", nullptr, set_storage<SaveOptions>)
      .def_readwrite("ranks", &SaveOptions::ranks);
  py::class_<ReadOptions>(module, "ReadOptions", py::module_local(), py::dynamic_attr())
      .def(py::init())
      .def_readwrite("mode", &ReadOptions::mode)
      .def_readwrite("verify_payload", &ReadOptions::verify_payload)
      .def_readwrite("key", &ReadOptions::key)
      .def_readwrite("max_threads", &ReadOptions::max_threads)
      .def_property("progress", nullptr, set_progress<ReadOptions>)
      .def_property("storage", nullptr, set_storage<ReadOptions>);
  py::class_<WriteOptions>(module, "WriteOptions", py::module_local(), py::dynamic_attr())
      .def(py::init())
      .def_readwrite("format", &WriteOptions::format)
      .def_readwrite("max_threads", &WriteOptions::max_threads)
      .def_property("progress", nullptr, set_progress<WriteOptions>)
      .def_property("storage", nullptr, set_storage<WriteOptions>);
}

}  // namespace optstate::python
