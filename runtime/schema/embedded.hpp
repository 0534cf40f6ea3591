// A schema as a file carries it. docs/internals/format.md describes the bytes.
#pragma once

#include <optional>
#include <string>

#include "optstate/schema.hpp"
#include "state/state_table.hpp"

namespace optstate::detail {

/// Empty for a schema past the limits that a reader sets.
std::string encode_schema(const SchemaSpec& spec);

/// The state's own schema, if it has one. It is untrusted: it creates no state, and its rules may
/// take work only in proportion to `state`. Throws Error if it is malformed or past a limit.
std::optional<Schema> embedded_schema(const StateTable& state);

/// That one, or else the known schema of the state's kind.
std::optional<Schema> schema_for(const StateTable& state);

/// Each field's declaration, by a name such as `state.exp_avg`.
Dict<std::string> declarations_of(const SchemaSpec& spec);

/// How the state's own schema differs from `reader`. Empty if it does not, or cannot be read.
std::string schema_differences(const StateTable& state, const Schema& reader);

}  // namespace optstate::detail
