// Python's side of the load pipeline. Each participant wraps an adapter from _module.py,
// _stateful.py or _optimizer.py; it is made with the GIL, and takes it again whenever it needs it.
#pragma once

#include <memory>

#include "pipeline/load/staging.hpp"
#include "python/binding/values.hpp"

namespace optstate::python {

std::unique_ptr<detail::Participant> optimizer_participant(py::handle adapter);
std::unique_ptr<detail::Participant> module_participant(py::handle adapter);
std::unique_ptr<detail::Participant> stateful_participant(py::handle adapter);

/// Has the load call `adapter.apply(*arguments)`, later `adapter.confirm()`, which lists what
/// differs, and `adapter.undo()` if it fails after all.
void add_trial(detail::Load& load, const Shared& adapter, const Shared& arguments);

}  // namespace optstate::python
