#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace optstate::cli {

/// One name on each line, in UTF-8 or UTF-16. Byte-order marks, any line ends, blank lines and
/// spaces around a name are ignored. Throws Error, with the line, for a repeat or for other bytes.
std::vector<std::string> read_names(const std::filesystem::path& path);

}  // namespace optstate::cli
