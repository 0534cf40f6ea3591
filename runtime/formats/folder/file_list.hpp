// A framework's checkpoint folder. Its index lists each file's size and checksums, since
// safetensors and JSON have none.
#pragma once

#include "storage/file_set.hpp"

namespace optstate::detail {

extern const SetLayout kListedSet;

/// The index for these files. Those that are `self_checked` hold checksums that their load
/// verifies.
std::string file_list_of(const Location& folder, const NameSet& names, const NameSet& self_checked);

/// Finishes a killed save, and throws Error unless each listed file that is needed is as it was
/// saved. A folder with no list passes.
void require_intact_folder(const Location& folder, const NameSet& unneeded = {});

}  // namespace optstate::detail
