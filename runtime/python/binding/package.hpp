// What the Python package lends the module. The module imports none of the package's files.
#pragma once

#include <pybind11/pybind11.h>

namespace optstate::python {

namespace py = pybind11;

/// The arguments of connect(), whose types are in _core.pyi.
struct Package {
  py::object error;
  py::object problem;
  py::object report;
  py::object save_report;
  py::object saved;
  py::object warn;
  py::object describe;
  py::object rebuild;
};

/// Needs the GIL. It is never destroyed, since a background save may outlive the interpreter.
inline Package& package() {
  static auto* const connected = new Package;
  return *connected;
}

}  // namespace optstate::python
