#pragma once

#include <pybind11/pybind11.h>

namespace optstate::python {

/// Adds the `optstate` command, and what is behind history().
void bind_commands(pybind11::module_& module);

}  // namespace optstate::python
