#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace optstate::cli {

/// One name on each line, in UTF-8 or UTF-16. Byte-order marks, any line ends, blank lines and
/// spaces around a name are ignored. Throws Error, with the line, for a repeat or for other bytes.
std::vector<std::string> read_names(const std::filesystem::path& path);

/// Without the blanks and invisible marks that editors leave around a name.
std::string_view trimmed(std::string_view line);
/// Whether it is quoted, or part of a list.
bool looks_like_code(std::string_view line);

}  // namespace optstate::cli
