#include "python/binding/signals.hpp"

#include "state/interruption.hpp"

namespace optstate::python {
namespace {

// A handler is called with the frame that it interrupts, perhaps among its *args.
bool is_handler(const py::handle& frame, const py::handle& caller) {
  const py::object back = frame.attr("f_back");
  const auto is_caller = [&](py::handle value) {
    return PyFrame_Check(value.ptr()) && (value.is(caller) || value.is(back));
  };
  for (const py::handle value : py::list(frame.attr("f_locals").attr("values")())) {
    if (is_caller(value)) return true;
    if (PyTuple_CheckExact(value.ptr()) && py::len(value) > 0 &&
        is_caller(PyTuple_GET_ITEM(value.ptr(), py::len(value) - 1)))
      return true;
  }
  return false;
}

bool passed_through_handler(py::object trace) {
  for (py::object caller = py::none(); trace && !trace.is_none(); trace = trace.attr("tb_next")) {
    const py::object frame = trace.attr("tb_frame");
    if (is_handler(frame, std::exchange(caller, frame))) return true;
  }
  return false;
}

void run_handlers(detail::Activity /*activity*/) {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0)
    throw detail::Interrupted{std::make_exception_ptr(py::error_already_set())};
}

}  // namespace

bool is_from_signal(py::handle exception) {
  return PyErr_GivenExceptionMatches(exception.ptr(), PyExc_Exception) == 0 ||
         passed_through_handler(exception.attr("__traceback__"));
}

void pass_on_signal(const py::error_already_set& error) {
  if (!error.matches(PyExc_Exception) || passed_through_handler(error.trace()))
    throw detail::Interrupted{std::current_exception()};
}

void watching_signals(const std::function<void()>& body) {
  const py::gil_scoped_release released;
  detail::interruptibly(run_handlers, body);
}

void raising_later(const std::function<void()>& body) noexcept {
  try {
    watching_signals(body);
  } catch (const detail::Interrupted& interrupted) {
    const auto raise = [](void* held) {
      set_error(*std::unique_ptr<std::exception_ptr>(static_cast<std::exception_ptr*>(held)));
      return -1;
    };
    Py_AddPendingCall(raise, std::make_unique<std::exception_ptr>(interrupted.cause).release());
  }
}

void set_error(const std::exception_ptr& cause) {
  try {
    std::rethrow_exception(cause);
  } catch (const py::error_already_set& error) {
    PyErr_Restore(error.type().inc_ref().ptr(), error.value().inc_ref().ptr(),
                  error.trace().inc_ref().ptr());
  }
}

}  // namespace optstate::python
