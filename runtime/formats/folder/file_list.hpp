// A framework's checkpoint folder. Its index lists each file's size and checksums, since
// safetensors and JSON have none.
#pragma once

#include <map>

#include "storage/file_set.hpp"

namespace optstate::detail {

inline constexpr const char* kFileList = "optstate.json";

extern const SetLayout kListedSet;

struct ListedFile {
  std::uint64_t bytes = 0;
  std::optional<std::vector<std::uint64_t>>
      crcs{};  // One for each block. None if it is self-checked.
};
using FileList = std::map<std::string, ListedFile>;

/// Empty for a folder with no list. Throws Error for a damaged one.
FileList read_file_list(const Location& folder);

/// The index for these files. Those that are `self_checked` hold checksums that their load
/// verifies.
std::string file_list_of(const Location& folder, const NameSet& names, const NameSet& self_checked);

/// Finishes a killed save, and throws Error unless each listed file that is needed is as it was
/// saved. A folder with no list passes.
void require_intact_folder(const Location& folder, const NameSet& unneeded = {});

}  // namespace optstate::detail
