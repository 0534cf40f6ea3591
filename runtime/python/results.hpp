// Reports and errors as the classes of _types.py. Each needs the GIL.
#pragma once

#include "optstate/error.hpp"
#include "optstate/report.hpp"
#include "python/values.hpp"

namespace optstate::python {

py::object python_error(const Error& error);
py::object python_report(const LoadReport& report);

}  // namespace optstate::python
