// State that an object keeps in plain attributes, of which a save puts a record beside its state.
//
// An entry gives each attribute as a Map with its `kind`, a `text` that changes whenever it does,
// `is_scalar`, and for progress its `value`. A load restores progress, warns of a setting that
// differs, and refuses any other difference. Only progress reaches the file: of the rest it gets a
// hash.
#pragma once

#include "pipeline/participant.hpp"

namespace optstate::detail {

inline constexpr const char* kAttributesKey = "optstate_attributes";

Map record_of_attributes(Participant& participant, bool is_collective);
/// An entry that is no table or Map has no place for the record.
void record_attributes(Entry& entry, const Member& member, bool is_collective);

/// Removes the record from `saved`, and returns it, read if the load wants data.
Map take_attributes(Entry& saved, Load& load);

/// Before the load: adds a problem for each inner optimizer that was saved as another class.
void require_same_classes(const Map& saved, const Member& member, Load& load);

/// Once the member has taken its state.
void compare_attributes(const Map& saved, const Member& member, Load& load);

}  // namespace optstate::detail
