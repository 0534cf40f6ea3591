// A wrapper and the optimizer inside it, as one table. They share their groups. Each row has the
// inner optimizer's state under one more key, and `global` has the rest of it under the same.
#pragma once

#include "schema/rules.hpp"
#include "state/state_table.hpp"

namespace optstate::detail {

inline constexpr const char* kInnerKey = "optstate_inner";

inline bool has_inner(const StateTable& state) { return state.global.contains(kInnerKey); }

/// Throws Error if the two differ in their groups' members, or about an option.
void add_inner(StateTable& wrapper, const StateTable& inner);

/// The inverse, after which both have all the options. Throws Error for a malformed table.
StateTable take_inner(StateTable& wrapper);

/// For a wrapper that keeps its state in the inner optimizer's dicts: leaves it the keys that
/// `rules` declare, and returns the others.
StateTable take_undeclared(StateTable& wrapper, const SchemaRules& rules);

/// Those of the entries that are, or are not, fields of `table`.
Map declared_among(const Map& entries, const TableRules& table, bool is_wanted = true);

}  // namespace optstate::detail
