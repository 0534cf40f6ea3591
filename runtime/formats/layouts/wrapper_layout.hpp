// A wrapper's state as its Python class lays it out, which its schema describes.
#pragma once

#include <functional>

#include "optstate/schema.hpp"
#include "state/document.hpp"

namespace optstate::detail {

/// As to_python(), but for a wrapper in the form that its own load_state_dict() takes.
Value as_class_saves(const StateTable& state);

/// The first dict that has the wrapper's own two keys. Nothing if there is none, or if the schema
/// names none. The inner optimizer's part stays in the table's envelope.
std::optional<StateTable> find_wrapper(const Document& document, const Schema& schema);

/// Leaves the wrapper's own part of what a file had, in any layout. Throws Error if that has no
/// inner optimizer.
StateTable split_off_inner(StateTable& saved, const Schema& wrapper, const Schema* inner);

/// Turns a wrapper in its class's layout into one optimizer, as a native file has it. `schema_of`
/// gets the kind that the entry records, which may be empty, and may return null.
void join_wrapper(Entry& entry, const std::function<const Schema*(const std::string&)>& schema_of);

}  // namespace optstate::detail
