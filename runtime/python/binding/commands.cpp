#include "python/binding/commands.hpp"

#include <pybind11/stl.h>

#include "cli/commands.hpp"
#include "pipeline/analysis/history.hpp"
#include "python/binding/options.hpp"
#include "python/binding/paths.hpp"
#include "python/binding/run.hpp"
#include "python/binding/storage.hpp"

namespace optstate::python {
namespace {

int run_command(const std::vector<std::filesystem::path>& arguments, const py::function& locate,
                const py::function& prepare_plot, const py::function& plot) {
  std::vector<const char*> argv;
  argv.reserve(arguments.size());
  for (const std::filesystem::path& argument : arguments) argv.push_back(argument.c_str());
  cli::Host host;
  host.locate = [&](const std::string& text) {
    return asking_python([&] {
      const py::tuple found = locate(py::module_::import("os").attr("fsdecode")(py::bytes(text)));
      return detail::Location(found[0].cast<std::filesystem::path>(), storage_of(found[1]).get());
    });
  };
  host.prepare_plot = [&] { asking_python([&] { prepare_plot(); }); };
  host.plot = [&](const std::string& json, const std::filesystem::path& file) {
    asking_python([&] { plot(json, file); });
  };
  return without_gil([&] { return cli::run(static_cast<int>(argv.size()), argv.data(), host); });
}

py::list history_rows(const std::filesystem::path& path, const py::object& storage,
                      const std::string& field, const py::dict& keywords) {
  using pybind11::literals::operator""_a;
  const auto options = options_from<ReadOptions>(keywords, storage);
  const detail::History history = without_gil([&] {
    return detail::history_of({path, options.storage},
                              {field, options.key, {options.max_threads, options.progress}});
  });
  for (const std::string& note : history.notes) package().warn(lenient(note));
  std::map<std::int64_t, py::list> by_step;
  for (const auto& [place, points] : history.tensors) {
    const py::str entry = lenient(place.entry);
    const py::str name = lenient(place.name);
    const py::str own_field = lenient(place.field);
    for (const auto& [step, found] : points) {
      const bool has_range = found.has_range();
      by_step[step].append(
          py::dict("step"_a = step, "entry"_a = entry, "name"_a = name, "field"_a = own_field,
                   "norm"_a = has_range ? found.norm() : NAN, "min"_a = has_range ? found.min : NAN,
                   "max"_a = has_range ? found.max : NAN, "non_finite"_a = found.non_finite));
    }
  }
  py::list rows;
  for (const auto& of_step : by_step) rows += of_step.second;
  return rows;
}

}  // namespace

void bind_commands(py::module_& module) {
  module.def("main", run_command);
  module.def("history", history_rows);
}

}  // namespace optstate::python
