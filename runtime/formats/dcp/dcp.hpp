// The directories of torch.distributed.checkpoint.
#pragma once

#include "state/document.hpp"
#include "state/limits.hpp"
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

/// DCP's chunks need not tell a tensor's order of dimensions. This attribute has the strides of
/// those that are not row-major, by key.
inline constexpr const char* kDcpStrides = "optstate_strides";

/// Our metadata ends with its pickle's CRC-32 and this mark. Python reads no further than the
/// pickle, so a program that rewrites the metadata drops them.
inline constexpr std::string_view kDcpSeal = "optstate-crc32";

/// How the manifest's name starts in a directory that ranks wrote.
inline constexpr const char* kDcpManifestStart = "manifest-";

/// An entry's name, and a step for each level inside it.
inline constexpr std::size_t kLongestDcpPath = kMaxDepth + 1;

bool is_dcp_metadata(const std::string& name);
bool is_dcp(const Location& directory);

/// Reads the metadata and all that is not a tensor. A tensor's chunk is opened when it is needed.
Value read_dcp(const Location& directory);

// Each program reads only its own kind, so beside another kind one checkpoint would be stale.

/// Throws Error if the directory holds a sharded checkpoint.
void require_room_for_dcp(const Location& directory);
/// Throws Error if it holds one of DCP.
void require_room_for_sharded(const Location& directory);
/// For a sharded checkpoint that is about to be read. Throws Error if DCP has written beside it.
void require_no_dcp_beside(const Location& directory);

/// Writes the file `name` with all that is not an item of the directory yet. Returns the metadata.
std::string write_dcp_data(const Location& directory, const std::string& name,
                           const Document& document, const WorkOptions& work);

/// A checkpoint in the directory is replaced atomically.
void write_dcp(const Location& directory, const Document& document, const WorkOptions& work);

}  // namespace optstate::detail
