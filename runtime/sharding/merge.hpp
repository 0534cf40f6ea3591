#pragma once

#include "formats/registry.hpp"
#include "optstate/error.hpp"

namespace optstate::detail {

/// What becomes of a value that differs between the ranks.
enum class Copies : std::uint8_t {
  apart,
  /// As in DCP: the first rank's, and in a dict also the keys that only others have.
  united,
};

/// A sharded checkpoint as one document of global tensors, which stay in the ranks' files. What
/// cannot be merged stays apart, as `NAME[0:4, 0:3]` or `NAME@RANK`; `apart` says why, with
/// Code::unsupported where the result is then of no use to a trainer.
Document merge_sharded(const Opened& opened, Problems& apart, Copies copies = Copies::apart);

/// Drops the problems of entries that `key` does not lead into.
void keep_those_under(const std::string& key, Problems& apart);
/// Throws those that leave the result of no use.
void require_merged(Problems apart);

}  // namespace optstate::detail
