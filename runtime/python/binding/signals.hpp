// Python's signal handlers run between bytecodes, or when native code asks. Whatever one raises
// leaves the library as it was raised.
#pragma once

#include <pybind11/pybind11.h>

#include <functional>

namespace optstate::python {

namespace py = pybind11;

/// Whether it is no Exception, like KeyboardInterrupt, or passed through a signal's handler. It
/// runs no bytecode. Needs the GIL.
bool is_from_signal(py::handle exception);

/// For a handler of py::error_already_set: throws Interrupted if it is from a signal.
void pass_on_signal(const py::error_already_set& error);

/// Runs `body` without the GIL, and lets handlers run and stop it.
void watching_signals(const std::function<void()>& body);

/// The same for a destructor, which cannot raise: the next bytecode does.
void raising_later(const std::function<void()>& body) noexcept;

/// Sets Python's error to what an Interrupted carries. Unlike restore(), this can be repeated.
void set_error(const std::exception_ptr& cause);

}  // namespace optstate::python
