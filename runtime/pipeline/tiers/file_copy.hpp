// Copying and checking whole .optstate files, as they are.
#pragma once

#include "storage/location.hpp"

namespace optstate::detail {

/// Durably and atomically.
void copy_bytes(const Input& from, const Location& to);

/// Checks every checksum. Throws an Error for which is_damage() holds, also if it is missing.
void verify_file(const Location& folder, const std::string& name);

}  // namespace optstate::detail
