// The directories of torch.distributed.checkpoint.
#pragma once

#include "state/document.hpp"
#include "storage/file_set.hpp"
#include "storage/workers.hpp"

namespace optstate::detail {

inline constexpr const char* kDcpMetadata = ".metadata";

extern const SetLayout kDcpSet;

/// DCP turns every key into text. Under this attribute, which it ignores, our metadata lists the
/// paths that end in an integer key.
inline constexpr const char* kDcpIntegerKeys = "optstate_integer_keys";

/// DCP keeps only a dict's leaves. Under this attribute, our metadata lists the dicts that are
/// empty or of a subclass: each one's path, and its pickle with no items, which DCP never opens.
inline constexpr const char* kDcpDicts = "optstate_dicts";

bool is_dcp_metadata(const std::string& name);
bool is_dcp(const Location& directory);

/// Reads the metadata and all that is not a tensor. A tensor's chunk is opened when it is needed.
Value read_dcp(const Location& directory);

/// Optimizers get the keys of get_optimizer_state_dict(). A checkpoint in the directory is replaced
/// atomically.
void write_dcp(const Location& directory, const Document& document, const WorkOptions& work);

}  // namespace optstate::detail
