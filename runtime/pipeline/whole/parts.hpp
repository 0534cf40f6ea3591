// Parts of one whole, such as a pipeline's stages: several modules or optimizers that are one
// entry, merged by name. A front end gives each as a Member with the entry's name and `is_part`.
#pragma once

#include "pipeline/load/pairing.hpp"
#include "pipeline/run.hpp"

namespace optstate::detail {

/// Those of the optimizers among the parts, for with_parts_joined().
std::vector<std::string> kinds_of_parts(const std::vector<Member>& members);

/// One member for each whole. If an entry has several of the `kinds`, which are those of all ranks,
/// each kind is a whole named ENTRY.KIND. The members are described.
std::vector<Member> with_parts_joined(std::vector<Member> members,
                                      const std::vector<std::string>& kinds);
/// Throws Error unless each whole's parts can be merged.
void require_joinable(const std::vector<Member>& members);

/// What `capture` gives for the member, or for its parts, merged.
Entry joined_capture(const Member& member, const std::function<Entry(const Member&)>& capture);

/// Gives each part a pairing of its own, with its share of the saved entry. The renames are then
/// applied, and added to `renamed`.
void deal_to_parts(Pairings& all, const Run& run, std::vector<LoadReport::Renamed>& renamed);

}  // namespace optstate::detail
