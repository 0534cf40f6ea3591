// A storage of the package's _storage folder, behind the C++ interface.
#pragma once

#include "optstate/storage.hpp"
#include "python/binding/results.hpp"
#include "python/binding/values.hpp"
#include "state/interruption.hpp"

namespace optstate::python {

/// Runs `call` with the GIL, and turns what Python raises into an Error.
template <class Call>
auto asking_python(const Call& call) {
  return with_gil([&] {
    try {
      return call();
    } catch (const py::error_already_set& error) {
      pass_on_signal(error);
      detail::poll_interruption(detail::Activity::working);  // It may have heeded should_stop().
      throw error_from_python(error.value());
    }
  });
}

/// Null for None. Needs the GIL; the result takes it for each call, on any thread.
std::shared_ptr<Storage> storage_of(const py::object& storage);

/// Adds check_storage(), should_stop() and main().
void bind_storage(py::module_& module);

}  // namespace optstate::python
