// The name under which a file is written. It says which process writes it, so that another can
// tell what a killed save left from what a live one holds. Locks could not: many mounts keep them
// to one host, and a forked child keeps them alive.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace optstate::detail {

/// A new one, beside `target`.
std::filesystem::path temporary_for(const std::filesystem::path& target);

/// If `name` is that of a temporary file, the name that it was meant to get.
std::optional<std::string> target_of_temporary(const std::string& name);

/// Whether `name`, in the folder of `target`, is what a killed save to it left. Throws Error.
bool is_abandoned_temporary(const std::string& name, const std::filesystem::path& target);

}  // namespace optstate::detail
