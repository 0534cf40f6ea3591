// What the subcommands share: opening a file, finding its optimizers, and reading its tensors.
#pragma once

#include <string>

#include "cli/commands.hpp"
#include "device/damage.hpp"
#include "device/transfer.hpp"
#include "formats/registry.hpp"
#include "optstate/options.hpp"
#include "schema/conform.hpp"

namespace optstate::cli {

using Ruled = std::vector<detail::RuledTensor>;

/// What to do about shards that cannot be merged. The last refuses them too, and takes the first
/// rank's copy of a value that differs between ranks.
enum class Unmerged : std::uint8_t { refuse, keep_apart, first_rank };

inline constexpr const char* kUnusedRename =
    "--rename matches no name; it replaces whole leading segments";

/// The part that --key selects. If that is one optimizer, in any layout, it is a StateTable.
detail::Opened open_input(const detail::Location& path, const Arguments& arguments,
                          Unmerged unmerged = Unmerged::keep_apart);

/// The schema of the kind that --optimizer names, or else the only --schema. May be null.
const Schema* named_schema(const Arguments& arguments);

/// Gives the state its --schema. Records the kind that --optimizer names, or else one that the keys
/// leave no doubt about.
void settle_kind(detail::StateTable& state, const Arguments& arguments);

/// Copies of all optimizers, however deep, by dotted key and with their kinds settled.
Dict<detail::StateTable> optimizers_in(const detail::Document& document,
                                       const Arguments& arguments);

/// Adds what breaks the state's schema to `findings`. Returns the schema, if one is known.
std::optional<Schema> check_rules(const std::string& key, const detail::StateTable& state,
                                  detail::Findings& findings);

/// Verifies every checksum, and throws an Error that names damaged tensors.
void verify_tensors(const detail::Document& document, const Progress& progress, const Ruled& ruled);

/// A writer may reorder their elements, and would then fetch each anew for every chunk.
void fetch_remote_unless_row_major(detail::Document& document);

}  // namespace optstate::cli
