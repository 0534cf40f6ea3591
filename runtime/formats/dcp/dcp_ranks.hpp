// A DCP directory that ranks write. Each writes its tensors as DCP's items, and beside them the
// rank's file of a sharded checkpoint, which only points at those. So optstate loads all that a
// sharded checkpoint holds, such as each rank's own values, for which DCP has no place.
#pragma once

#include "formats/dcp/dcp.hpp"
#include "formats/registry.hpp"

namespace optstate::detail {

/// The files that write_dcp_rank() writes.
NameSet dcp_rank_files(int rank, const std::string& id);

/// Returns the checksum of the rank's file.
std::uint64_t write_dcp_rank(const Location& directory, int rank, const std::string& id,
                             Document document, const WorkOptions& work);

/// Gives a rank's file back the tensors that it points at, if it does. Throws Error.
void attach_dcp_items(Document& document, const Location& directory,
                      const std::shared_ptr<OpenFiles>& pool);

/// `whole` is the merged checkpoint. Writes all of it that is not in an item yet, and commits.
void commit_dcp_ranks(const Location& directory, FileSet& files, const Document& manifest,
                      const Document& whole);

/// The directory as a sharded checkpoint, if ranks wrote it and it is still as they left it.
std::optional<Opened> as_written_by_ranks(const Opened& dcp);

}  // namespace optstate::detail
