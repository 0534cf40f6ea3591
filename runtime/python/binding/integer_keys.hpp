#pragma once

#include "python/binding/values.hpp"

namespace optstate::python {

/// DCP turns every key into text, and every dict into a plain one. This gives `saved` the integer
/// keys and the classes of `live`. Where that cannot tell, the adapter warns.
void restore_integer_keys(Value& saved, const Value& live, const detail::Trail& trail,
                          const Shared& adapter);

}  // namespace optstate::python
