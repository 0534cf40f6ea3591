#include "python/binding/results.hpp"

#include <algorithm>
#include <array>

namespace optstate::python {
namespace {

constexpr std::array kCodeNames = {
    "io",          "bad_format", "damaged",     "limit",        "wrong_optimizer", "wrong_version",
    "missing",     "unexpected", "ambiguous",   "wrong_groups", "wrong_type",      "wrong_shape",
    "wrong_dtype", "bad_value",  "unsupported", "usage",        "cancelled",       "partly_loaded",
    "timeout",     "busy",       "diverged"};
static_assert(kCodeNames.size() == static_cast<std::size_t>(Code::diverged) + 1);

py::object result_class(const char* name) {
  return py::module_::import("optstate._results").attr(name);
}

// Names come from files, and need not be UTF-8.
py::str lenient(const std::string& text) {
  return py::reinterpret_steal<py::str>(
      PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

py::list lenient(const std::vector<std::string>& texts) {
  py::list out;
  for (const std::string& text : texts) out.append(lenient(text));
  return out;
}

// The load has been applied by now, so a value that Python cannot have back is only described.
py::object shown(const Value& value) {
  try {
    return object_of(value, {});
  } catch (const Error&) {
    return lenient(to_string(value));
  }
}

}  // namespace

py::object python_error(const Error& error) {
  py::list problems;
  for (const Problem& problem : error.problems()) {
    py::list path;
    for (const Step& step : problem.path)
      path.append(step.key.is_name() ? py::object(lenient(step.key.name()))
                                     : py::int_(step.key.index()));
    problems.append(result_class("Problem")(kCodeNames.at(static_cast<std::size_t>(problem.code)),
                                            py::tuple(path), lenient(problem.message),
                                            lenient(problem.expected), lenient(problem.found),
                                            lenient(problem.entry)));
  }
  return result_class("Error")(lenient(error.what()), problems, lenient(error.hint()));
}

Error error_from_python(const py::object& exception) {
  if (!py::isinstance(exception, result_class("Error"))) {
    const py::str text =
        py::str("{}: {}").format(py::type::of(exception).attr("__name__"), exception);
    return {"", {{.code = Code::io, .message = text}}};
  }
  const py::object first = exception.attr("problems")[py::int_(0)];
  const auto* const name = std::ranges::find(kCodeNames, first.attr("code").cast<std::string>());
  const Code code =
      name == kCodeNames.end() ? Code::io : static_cast<Code>(name - kCodeNames.begin());
  return {"",
          {{.code = code, .message = py::str(first.attr("message"))}},
          py::str(exception.attr("hint"))};
}

py::object python_report(const LoadReport& report) {
  py::dict renamed;
  for (const auto& [from, to] : report.renamed) renamed[lenient(from)] = lenient(to);
  py::dict changed;
  for (const auto& [option, before, after] : report.changed)
    changed[lenient(option)] = py::make_tuple(shown(before), shown(after));
  return result_class("LoadReport")(
      lenient(report.loaded), lenient(report.missing), lenient(report.unexpected), renamed, changed,
      lenient(report.notes), report.bytes_mapped, report.bytes_copied, report.payload_verified,
      report.dry_run, lenient(to_string(report)));
}

}  // namespace optstate::python
