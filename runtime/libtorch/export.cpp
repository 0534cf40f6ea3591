#include "pipeline/entries/module.hpp"
#include "pipeline/save/export_run.hpp"

namespace optstate::detail {

void export_module(const std::filesystem::path& folder, const NamedTensors& parameters,
                   const NamedTensors& buffers, const ExportOptions& options) {
  ModuleParticipant module([&] { return parameters; }, [&] { return buffers; });
  export_run(folder, Run({{"model", &module}}), {options});
}

}  // namespace optstate::detail
