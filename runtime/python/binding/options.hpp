// A call's keyword arguments as the engine's options. _api/options.py has their types.
#pragma once

#include "optstate/read_write.hpp"
#include "python/binding/values.hpp"

namespace optstate::python {

template <class Options>
struct HeldOptions : Options {
  std::shared_ptr<Storage> owned_storage;
};

/// For each kind of options. `storage` may be None. The result borrows the ranks.
/// Raises TypeError or ValueError.
template <class Options>
HeldOptions<Options> options_from(const py::dict& keywords, const py::object& storage);

}  // namespace optstate::python
