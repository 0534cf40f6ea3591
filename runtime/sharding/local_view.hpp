// A saved entry as one rank would have saved it alone, so that the ordinary pipeline can load it.
#pragma once

#include <vector>

#include "optstate/options.hpp"
#include "optstate/report.hpp"
#include "sharding/live_tensor.hpp"
#include "sharding/saved_entry.hpp"
#include "state/renaming.hpp"

namespace optstate::detail {

struct Loader {
  int rank;
  int size;
  const LoadOptions& options;
  Renamer renamer;
  /// Whether a value that each of another number of ranks had for itself becomes None.
  bool can_do_without;
};

class LocalView {
 public:
  /// Renames and matches; opens no file. `schema` may be null. All is borrowed.
  LocalView(const SavedEntry& saved, const std::vector<LiveTensor>& live, const Schema* schema,
            const Loader& loader);

  /// What this rank takes, as in EntryClaims.
  std::vector<std::int64_t> claims() const;

  /// `unclaimed` are the positions of the items that no rank takes. They are included with no
  /// data, so that they count as unexpected. Throws Error with each item that cannot be had.
  Entry take(const std::vector<std::int64_t>& unclaimed) const;

  const std::vector<LoadReport::Renamed>& renamed() const { return renamed_; }

 private:
  struct Match {
    std::size_t item;
    const LiveTensor* tensor;  // Null for an item that no rank takes.
    std::string local_name;
  };

  void match();
  const SavedPart* own_part(const Item& item) const;
  std::optional<ParamState> read(const Match& match) const;
  StateTable take_optimizer(Dict<ParamState> params, const std::vector<Match>& matches) const;
  Entry take_whole() const;

  const SavedEntry& saved_;
  const std::vector<LiveTensor>& live_;
  const Schema* schema_;
  const Loader& loader_;
  std::vector<std::string> new_names_;  // Of each item, after the renames.
  std::vector<LoadReport::Renamed> renamed_;
  std::vector<Match> matches_;
};

}  // namespace optstate::detail
