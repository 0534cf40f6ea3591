// Reports and errors as the classes of _types.py. Each needs the GIL.
#pragma once

#include "optstate/error.hpp"
#include "optstate/report.hpp"
#include "python/binding/values.hpp"

namespace optstate::python {

py::object python_error(const Error& error);
/// One of that class keeps its code. Any other exception gets Code::io.
Error error_from_python(const py::object& exception);
py::object python_report(const LoadReport& report);

}  // namespace optstate::python
