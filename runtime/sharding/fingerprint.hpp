#pragma once

#include <cstdint>
#include <vector>

#include "state/document.hpp"

namespace optstate::detail {

/// A hash of each entry, with all its tensors' bytes. They must be in memory, on any device.
std::vector<std::int64_t> fingerprints(std::vector<Entry> entries, int max_threads);

/// A hash that reads no tensor: of their descriptions, step counts included, and of all else.
std::int64_t outline_fingerprint(Document document);

}  // namespace optstate::detail
