#pragma once

#include <variant>

#include "state/state_table.hpp"

namespace optstate::detail {

/// An optimizer, or any other value. A module is a Map of tensors by name.
using Entry = std::variant<StateTable, Value>;

/// What one file holds, by entry name. Every format reads and writes this.
using Document = Dict<Entry>;

/// The only entry of a file that is one thing: a lone optimizer, or a bare dict of tensors.
inline constexpr const char* kRootEntry = "";

/// What a Checkpoint saves without being asked. The first two are followed by a dot and their
/// optimizer's entry.
inline constexpr const char* kGradientsEntry = "optstate_gradients";
inline constexpr const char* kLooseTensorsEntry = "optstate_tensors";
inline constexpr const char* kGeneratorsEntry = "optstate_random";
inline constexpr const char* kSaverEntry = "optstate_saver";

/// Under this key, an entry that is a Map records which devices its tensors were on.
inline constexpr const char* kDevicesKey = "optstate_devices";
/// And under this one, as an optimizer does too, which of its tensors are views of another.
inline constexpr const char* kViewsKey = "optstate_views";

inline bool is_implicit_entry(std::string_view name) {
  name = name.substr(0, name.find('.'));
  return name == kGradientsEntry || name == kLooseTensorsEntry || name == kGeneratorsEntry ||
         name == kSaverEntry;
}

}  // namespace optstate::detail
