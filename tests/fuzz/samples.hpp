#pragma once

#include "state/document.hpp"

namespace optstate::fuzz {

/// AdamW's state for the parameters `w` of [4, 3] and `b` of [4].
StateDict sample_optimizer();

/// Small documents that hold every kind of value between them.
std::vector<detail::Document> sample_documents();

}  // namespace optstate::fuzz
