// Schemas in optstate._core: those that Python loads, and flat keys.
#pragma once

#include "python/binding/values.hpp"

namespace optstate::python {

/// The schema that an optimizer's adapter was given, or else that of its kind, or a stand-in.
Schema schema_of_adapter(py::handle adapter, const std::vector<std::string>& option_keys = {});

/// Lets `edit` change the state in the form of a state_dict(), and keeps what that cannot hold.
/// Takes the GIL.
void edit_in_python(detail::StateTable& state, const std::function<py::object(py::object)>& edit);
detail::StateTable state_of_envelope(py::handle envelope);

void bind_schemas(py::module_& module);

}  // namespace optstate::python
