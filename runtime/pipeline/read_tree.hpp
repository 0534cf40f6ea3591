#pragma once

#include "optstate/read_write.hpp"
#include "pipeline/run.hpp"

namespace optstate::detail {

/// optstate::read(), for a front end that has its own way to warn.
Value read_tree(const std::filesystem::path& path, const ReadOptions& options, const Run& run);

}  // namespace optstate::detail
