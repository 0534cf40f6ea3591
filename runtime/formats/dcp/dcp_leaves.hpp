// How DCP takes a document apart.
#pragma once

#include <functional>

#include "state/box.hpp"
#include "state/document.hpp"

namespace optstate::detail {

/// Optimizers get the keys of get_optimizer_state_dict().
Value dcp_root(const Document& document);

/// The items of a value that DCP enters as a dict, or null. Pickle describes a Counter as a call.
const Map* dcp_dict(const Value& value);

using DcpVisitor =
    std::function<void(const Value&, const Tuple& path, const std::string& flat_key)>;
/// Visits each dict and each leaf. Throws Error for a path that is too long.
void walk_dcp(const Value& root, const DcpVisitor& visit);

/// One box for a leaf that is no tensor.
std::vector<Box> dcp_chunks(const Value& leaf);

}  // namespace optstate::detail
