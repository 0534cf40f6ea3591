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

std::string summary_of(const py::object& exception) {
  return py::str("{}: {}").format(py::type::of(exception).attr("__name__"), exception);
}

py::list all_lenient(const std::vector<std::string>& texts) {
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

py::str lenient(const std::string& text) {
  return py::reinterpret_steal<py::str>(
      PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

Problems problems_in(py::handle problems) {
  Problems out;
  for (const py::handle problem : problems) {
    const auto* const name =
        std::ranges::find(kCodeNames, problem.attr("code").cast<std::string>());
    Path path;
    for (const py::handle key : problem.attr("path"))
      path.emplace_back(py::isinstance<py::int_>(key) ? Key(key.cast<std::int64_t>())
                                                      : Key(key.cast<std::string>()));
    out.push_back(
        {name == kCodeNames.end() ? Code::io : static_cast<Code>(name - kCodeNames.begin()),
         std::move(path), py::str(problem.attr("message"))});
  }
  return out;
}

void throw_as_engine_error(const py::error_already_set& error) {
  const py::object& exception = error.value();
  if (!py::isinstance(exception, package().error))
    throw PythonFailure(summary_of(exception), std::current_exception());
  throw Error("", problems_in(exception.attr("problems")), py::str(exception.attr("hint")));
}

py::object python_error(const Error& error) {
  py::list problems;
  for (const Problem& problem : error.problems()) {
    py::list path;
    for (const Step& step : problem.path)
      path.append(step.key.is_name() ? py::object(lenient(step.key.name()))
                                     : py::int_(step.key.index()));
    problems.append(package().problem(kCodeNames.at(static_cast<std::size_t>(problem.code)),
                                      py::tuple(path), lenient(problem.message),
                                      lenient(problem.expected), lenient(problem.found),
                                      lenient(problem.entry)));
  }
  return package().error(lenient(error.what()), problems, lenient(error.hint()));
}

Error error_from_python(const py::object& exception) {
  if (!py::isinstance(exception, package().error))
    return {"", {{.code = Code::io, .message = summary_of(exception)}}};
  const Problem first = problems_in(exception.attr("problems")).at(0);
  return {"", {{.code = first.code, .message = first.message}}, py::str(exception.attr("hint"))};
}

py::object python_report(const SaveReport& report) {
  return package().save_report(report.bytes, report.seconds, report.seconds_blocked,
                               lenient(to_string(report)));
}

py::object python_report(const LoadReport& report) {
  py::dict renamed;
  for (const auto& [from, to] : report.renamed) renamed[lenient(from)] = lenient(to);
  py::dict changed;
  for (const auto& [option, before, after] : report.changed)
    changed[lenient(option)] = py::make_tuple(shown(before), shown(after));
  return package().report(
      all_lenient(report.loaded), all_lenient(report.missing), all_lenient(report.unexpected),
      renamed, changed, all_lenient(report.notes), report.bytes_mapped, report.bytes_copied,
      report.payload_verified, report.dry_run, report.seconds, lenient(to_string(report)));
}

}  // namespace optstate::python
