// One rank's load of one entry, and which saved rank's values it gets where each had its own.
#pragma once

#include <map>
#include <vector>

#include "optstate/options.hpp"
#include "sharding/live_tensor.hpp"
#include "sharding/saved_entry.hpp"
#include "state/renaming.hpp"

namespace optstate::detail {

/// What a rank's view of an entry comes with.
struct ViewDetails {
  enum class Use : std::uint8_t {
    load,
    leave_out,
    deal,  // The view is a List of every saved rank's value, for the entry's function.
  };
  struct Shard {
    at::Tensor local;
    bool is_its_own;  // If not, it only shows how the saved one is to be laid out.
  };

  Use use = Use::load;
  std::vector<std::string> notes{};
  std::vector<std::string> warnings{};
  std::vector<std::string> unexpected{};
  /// The live shard for each of a tree's leaves that is to be one.
  std::map<const StoredTensor*, Shard> shards{};
};

/// Whether the entry says what it gets on other ranks.
inline bool has_rank_policy(const LoadOptions& options) {
  return !std::holds_alternative<std::monostate>(options.on_other_ranks);
}

struct Loader {
  int rank;
  int size;
  const LoadOptions& options;
  Renamer renamer;
  /// Whether a value that each of other ranks had for itself becomes None.
  bool can_do_without;
  /// The entry's state now. None if it must not be read.
  std::function<const Value&()> live{};
  /// Says how these ranks differ from those that saved, unless they are the same.
  std::string other_ranks{};
  ViewDetails details{};

  OtherRanks policy() const;
  [[noreturn]] void refuse(const SavedEntry& saved) const;

  /// A parameter's state, a module's tensor or a leaf. Nothing if this rank had none. `now` gives
  /// the live value, or null. `schema` may be null.
  std::optional<ParamState> read(const SavedEntry& saved, const std::string& name,
                                 const LiveTensor& tensor, const Schema* schema,
                                 const std::function<const Value*()>& now);
  /// An optimizer's state that is no one parameter's. Null if this rank had none.
  const SavedPart* own_rest(const SavedEntry& saved) const;
  /// An entry that is taken as one value.
  Value read_whole(const SavedEntry& saved);

 private:
  Value read_for_other_ranks(const SavedEntry& saved, const std::vector<int>& savers);
};

}  // namespace optstate::detail
