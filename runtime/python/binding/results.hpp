// Reports and errors as the classes of _results.py. Each needs the GIL.
#pragma once

#include "optstate/error.hpp"
#include "optstate/report.hpp"
#include "python/binding/values.hpp"

namespace optstate::python {

/// Carries an exception of Python's through the engine. Other ranks get its what().
struct PythonFailure : std::runtime_error {
  PythonFailure(const std::string& text, std::exception_ptr original)
      : std::runtime_error(text), cause(std::move(original)) {}
  std::exception_ptr cause;
};

/// For a handler. Throws an Error if the exception is an optstate.Error, or else a PythonFailure.
[[noreturn]] void throw_as_engine_error(const py::error_already_set& error);

/// Names come from files, and need not be UTF-8.
py::str lenient(const std::string& text);

Problems problems_in(py::handle problems);
py::object python_error(const Error& error);
/// One of that class keeps its code. Any other exception gets Code::io.
Error error_from_python(const py::object& exception);
py::object python_report(const LoadReport& report);
py::object python_report(const SaveReport& report);

}  // namespace optstate::python
