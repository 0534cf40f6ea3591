// Which of a file's entries each member of a checkpoint loads.
#pragma once

#include <string>
#include <vector>

#include "optstate/error.hpp"
#include "pipeline/participant.hpp"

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
};

struct Pairings {
  std::vector<Pairing> pairs;
  /// What is left over on either side.
  std::vector<std::string> missing;
  std::vector<std::string> unexpected;
  Problems problems;
};

/// Passes over the members that do not load.
Pairings pair_entries(Document document, const std::vector<Member>& all, Selection selection,
                      const LoadOptions& options);

}  // namespace optstate::detail
