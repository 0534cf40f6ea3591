// An entry's own `key` says where it lies in the formats of other programs. The empty key is the
// top level, which it shares with the other entries, as torchtitan's weights do.
#pragma once

#include "formats/format.hpp"
#include "pipeline/participant.hpp"

namespace optstate::detail {

/// By the names of those members that have one.
Dict<std::string> keys_of(const std::vector<Member>& members);

/// For a load: gives what lies at each key its member's name. optstate's own format has entries by
/// their names, which count there if a key leads nowhere. A module needs no key for
/// tensors that lie among the entries. Throws Error.
Document taken_from_keys(Document document, const Format& format,
                         const std::vector<Member>& members, const LoadOptions& options);

}  // namespace optstate::detail
