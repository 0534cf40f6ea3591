// Documents as Python lays them out: an optimizer is {state: {id: ...}, param_groups: [...]}.
#pragma once

#include "state/document.hpp"

namespace optstate::detail {

/// A schema's `setting` fields lie beside "state", where load_state_dict() ignores them.
inline constexpr const char* kSettingsKey = "optstate_settings";

/// The kind and version lie there too, or a later version of a user's schema could not migrate.
inline constexpr const char* kSchemaKey = "optstate_schema";

/// For an item of a group's "params": its key in "state".
Key key_of_id(const Value& id);

/// Whether the value is shaped like an optimizer's state_dict().
bool is_python_optimizer(const Value& value);

/// Throws Error where it is inconsistent.
StateTable from_python(Map envelope);

/// Named state gets the ids 0 to n-1 and `param_names`. State that C++ saved gets the forms that
/// its schema declares, such as a tensor for `step`; state that came from Python stays as it was.
Value to_python(const StateTable& state);

/// The other top-level keys of an optimizer's state_dict(). The first makes room for them, and the
/// second removes one, or gives None.
Map& envelope_of(StateTable& state);
Value take_from_envelope(StateTable& state, const char* key);

/// What optstate notes about an entry stands in a table's envelope, or among a Map's keys. Other
/// entries have no place for it.
void put_record(Entry& entry, const char* key, Map record);
/// None if there is none.
Value take_record(Entry& entry, const char* key);

/// Whether it is a plain dict with names for keys, and neither just an optimizer nor just tensors.
bool has_entries(const Value& root);

/// The items of such a dict become the entries. Optimizers among those become tables.
Document document_of(Value root);
Value root_of(const Document& document);

}  // namespace optstate::detail
