// A background save whose copy runs beside the next forward and backward pass.
#pragma once

#include <functional>
#include <vector>

#include "formats/registry.hpp"
#include "pipeline/participant.hpp"

namespace optstate::detail {

/// Copies all of a document's tensors, and returns what writes those copies.
using Detach = std::function<Write(Document, const WorkOptions&)>;

/// The two halves of a save, for one thread to call in order.
struct SaveSteps {
  /// May be empty. It never throws: a failure is left to `write`. Returns the seconds for which
  /// training waited for it.
  std::function<double()> copy{};
  Write write{};
};

/// Copies now what a forward pass may change. The optimizers' state and parameters, and the
/// modules' frozen parameters, are left to `copy`. finish_overlapped_copies() waits for that, and
/// so does any operator that writes to one of them. The save fails if something else changes one.
SaveSteps overlapped(Document document, const std::vector<Member>& members, const WorkOptions& work,
                     Detach detach);

}  // namespace optstate::detail
