#pragma once

#include "pipeline/load/staging.hpp"

namespace optstate::detail {

/// DCP turns every key into text, and every dict into a plain one. This gives `saved` the integer
/// keys and the classes of `live`. Where that cannot tell, the load warns.
void restore_integer_keys(Value& saved, const Value& live, const Trail& trail, Load& load);

}  // namespace optstate::detail
