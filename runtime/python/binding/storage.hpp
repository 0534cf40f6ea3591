// A storage of the package's _storage folder, behind the C++ interface.
#pragma once

#include "optstate/storage.hpp"
#include "python/binding/values.hpp"

namespace optstate::python {

/// Null for None. Needs the GIL; the result takes it for each call, on any thread.
std::shared_ptr<Storage> storage_of(const py::object& storage);

/// The setter of `storage` for options that have dynamic attributes, one of which owns it.
template <class Options>
void set_storage(const py::object& options, const py::object& storage) {
  auto owned = std::make_unique<std::shared_ptr<Storage>>(storage_of(storage));
  options.cast<Options&>().storage = owned->get();
  options.attr("_storage") = py::capsule(
      owned.release(), [](void* held) { delete static_cast<std::shared_ptr<Storage>*>(held); });
}

/// Adds check_storage(), should_stop() and main().
void bind_storage(py::module_& module);

}  // namespace optstate::python
