// Python objects to and from Values. Each needs the GIL, and throws Error with the value's path.
#pragma once

#include <pybind11/pybind11.h>

#include "optstate/value.hpp"
#include "python/binding/package.hpp"
#include "python/binding/signals.hpp"
#include "state/failure.hpp"
#include "state/state_table.hpp"

namespace optstate::python {

enum class Subclasses : std::uint8_t {
  unwrap,  // A DTensor becomes its local tensor, and a subclass with parts an Object.
  keep,    // For values that only pass through.
  whole,   // A DTensor is refused, since only part of it is here.
};

Value value_of(py::handle object, const detail::Trail& trail,
               Subclasses tensors = Subclasses::unwrap);
py::object object_of(const Value& value, const detail::Trail& trail);

/// Fills a row from a parameter's state, with no Map in between.
void read_row(py::handle state, detail::StateTable& table, std::size_t row);

/// For a pass over a list of states that is at `row`.
void prefetch_states_after(const py::list& states, std::size_t row);

at::Tensor tensor_of(py::handle object);

/// The distinct objects in the lists, by identity, and for each list its items' positions in those.
py::tuple number_objects(const py::list& lists);

/// Runs `body` with the GIL. It must return nothing that belongs to Python.
template <class Body>
auto with_gil(const Body& body) {
  const py::gil_scoped_acquire gil;
  try {
    return body();
  } catch (const py::error_already_set& error) {
    pass_on_signal(error);
    throw;
  }
}

/// A Python object that may be copied and dropped without the GIL.
using Shared = std::shared_ptr<py::object>;
Shared share(py::object object);

}  // namespace optstate::python
