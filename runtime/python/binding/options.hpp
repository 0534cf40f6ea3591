#pragma once

#include "python/binding/values.hpp"

namespace optstate::python {

/// The option structs and their enums, which _options.py fills.
void bind_options(py::module_& module);

}  // namespace optstate::python
