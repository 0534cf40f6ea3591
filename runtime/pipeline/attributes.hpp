// State that an object keeps in plain attributes. A save records a digest of each beside the state.
// A load cannot know which are settings and which are progress, so it warns of those that differ.
#pragma once

#include "pipeline/participant.hpp"

namespace optstate::detail {

inline constexpr const char* kAttributesKey = "optstate_attributes";

/// An entry that is no table or Map has no place for the record.
void record_attributes(Entry& entry, const Member& member, bool is_collective);

/// Removes the record from `saved`, and returns it.
Map take_attributes(Entry& saved);

/// Before the load: adds a problem for each inner optimizer that was saved as another class.
void require_same_classes(const Map& saved, const Member& member, Load& load);

/// After the load.
void warn_of_attributes(const Map& saved, const Member& member, Load& load);

}  // namespace optstate::detail
