// Schemas in optstate._core.
#pragma once

#include "python/binding/values.hpp"

namespace optstate::python {

/// `kind` is a Schema, or the name of a shipped one, or else a name that gets a stand-in.
Schema schema_of_kind(py::handle kind, const std::vector<std::string>& option_keys = {});

/// Lets `edit` change the state in the form of a state_dict(), and keeps what that cannot hold.
/// Takes the GIL.
void edit_in_python(detail::StateTable& state, const std::function<py::object(py::object)>& edit);
detail::StateTable state_of_envelope(py::handle envelope);

void bind_schemas(py::module_& module);

}  // namespace optstate::python
