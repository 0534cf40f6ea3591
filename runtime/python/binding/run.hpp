// Calling the engine for a Run of _api/run.py.
#pragma once

#include <deque>

#include "pipeline/run.hpp"
#include "python/binding/entry.hpp"
#include "python/binding/results.hpp"

namespace optstate::python {

/// As watching_signals(), with a result.
template <class Action>
auto without_gil(const Action& action) {
  if constexpr (std::is_void_v<decltype(action())>) {
    watching_signals(action);
  } else {
    // If a signal is raised after all, the result is dropped here, which may wait for a thread.
    std::optional<decltype(action())> result;
    try {
      watching_signals([&] { result.emplace(action()); });
    } catch (...) {
      raising_later([&] { result.reset(); });
      throw;
    }
    return std::move(result).value();
  }
}

/// Made and destroyed with the GIL.
class PythonRun {
 public:
  explicit PythonRun(py::handle run);

  /// It borrows this object.
  const detail::Run& run() const { return run_; }

  /// Runs `action(run)` without the GIL, and then raises the engine's warnings.
  template <class Action>
  auto call(const Action& action) {
    std::optional result(without_gil([&] { return action(run_); }));
    try {
      for (const std::string& warning : warnings_) package().warn(lenient(warning));
    } catch (...) {
      raising_later([&] { result.reset(); });
      throw;
    }
    return *std::move(result);
  }

 private:
  std::deque<PythonEntry> entries_;
  std::vector<std::string> warnings_;
  detail::Run run_{{}};
};

/// Adds the functions behind flatten(), unflatten(), rehearse() and infer_schema().
void bind_tools(py::module_& module);

}  // namespace optstate::python
