// Which of a file's entries each member of a checkpoint loads.
#pragma once

#include <string>
#include <vector>

#include "optstate/error.hpp"
#include "pipeline/participant.hpp"
#include "sharding/loader.hpp"

namespace optstate::detail {

enum class Selection : std::uint8_t {
  /// One optimizer, under whatever name the source has it.
  lone_optimizer,
  /// By name; the source may hold more.
  some_entries,
  /// By name; other entries are unexpected.
  all_entries,
};

struct Pairing {
  std::string label;
  const Member* member;
  std::string saved_name;
  Entry saved;
  /// The call's, with those that were given for this entry.
  LoadOptions options;
  /// If not, the member is implicit, and gets an empty Map.
  bool is_in_file = true;
  ViewDetails details{};
};

struct Pairings {
  std::vector<Pairing> pairs;
  /// What is left over on either side.
  std::vector<const Member*> missing;
  std::vector<std::string> unexpected;
  Problems problems;
};

/// Splits a dict at the root into entries, unless it stands for the only member as a whole.
Document with_entries_for(Document document, const std::vector<Member>& all, Selection selection,
                          const LoadOptions& options);

/// The state_dict() of a container of optimizers, which 0.2.0 saved as an optimizer's.
/// Throws Error for any other optimizer.
Value state_of_container(StateTable saved);

LoadOptions options_for(const Member& member, LoadOptions options);

/// Passes over the members that do not load.
Pairings pair_entries(Document document, const std::vector<Member>& all, Selection selection,
                      const LoadOptions& options);

}  // namespace optstate::detail
