#pragma once

#include <string>
#include <utility>
#include <vector>

#include "device/chunk_reader.hpp"
#include "optstate/error.hpp"
#include "state/document.hpp"

namespace optstate::detail {

using LabelledEntries = std::vector<std::pair<std::string, const Entry*>>;

/// One problem for each damaged block, at the path of the first tensor in it.
Problems name_damage(const std::vector<Damage>& damage, const LabelledEntries& sources);

class Transfer;
struct RuledTensor;

/// Runs the first pass of a transfer from `document`, with these rules on values. Throws an Error
/// that names damaged tensors. Returns whether all had checksums.
bool finish_reading(Transfer& transfer, const Document& document,
                    std::span<const RuledTensor> ruled = {});

}  // namespace optstate::detail
