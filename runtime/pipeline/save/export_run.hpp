#pragma once

#include "formats/huggingface/folder_writer.hpp"
#include "pipeline/run.hpp"

namespace optstate::detail {

/// Writes the run's only member, a module, as a folder of weights.
void export_run(const std::filesystem::path& folder, Run run, ExportSettings settings);

}  // namespace optstate::detail
