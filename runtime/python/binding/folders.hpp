// What attach() needs to publish and check the files that a framework writes.
#pragma once

#include "python/binding/signals.hpp"

namespace optstate::python {

void bind_folders(py::module_& module);

}  // namespace optstate::python
