// Loading a run from a file or from memory.
#pragma once

#include <filesystem>
#include <string>

#include "optstate/report.hpp"
#include "pipeline/load/pairing.hpp"
#include "pipeline/run.hpp"

namespace optstate::detail {

/// `open` runs inside the load, so its errors carry `action` too.
LoadReport load_document(const std::string& action, const std::function<Document()>& open, Run run,
                         Selection selection, const LoadOptions& options);

LoadReport load_file(const std::filesystem::path& path, Run run, Selection selection,
                     const LoadOptions& options);

/// "1.5 MB in 0.012 s"
std::string cost_of(const LoadReport& report);

}  // namespace optstate::detail
