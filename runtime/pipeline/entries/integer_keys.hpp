#pragma once

#include "pipeline/load/staging.hpp"

namespace optstate::detail {

/// DCP turns every key into text, and every dict into a plain one. This gives `saved` the integer
/// keys and the classes of `live`. Where that cannot tell, the load warns.
void restore_integer_keys(Value& saved, const Value& live, const Trail& trail, Load& load);

/// Whether it is only empty dicts, and containers of those, for which DCP writes no key.
bool is_dropped_by_dcp(const Value& value);

/// Adds those parts of `live` that the file lacks and that DCP cannot have stored.
void restore_empty_dicts(Value& saved, const Value& live);

}  // namespace optstate::detail
