// A storage of the package's _storage folder, behind the C++ interface.
#pragma once

#include "optstate/storage.hpp"
#include "python/binding/values.hpp"

namespace optstate::python {

/// Null for None. Needs the GIL; the result takes it for each call, on any thread.
std::shared_ptr<Storage> storage_of(const py::object& storage);

/// Adds check_storage(), should_stop() and main().
void bind_storage(py::module_& module);

}  // namespace optstate::python
