// A saved entry as one rank would have saved it alone, so that the ordinary pipeline can load it.
#pragma once

#include <vector>

#include "optstate/report.hpp"
#include "sharding/loader.hpp"

namespace optstate::detail {

/// What lies beside a module's tensors, such as `_metadata`, goes by the same names as they do.
std::shared_ptr<const Object> with_renames(std::shared_ptr<const Object> module_class,
                                           const Renamer& renamer);

class LocalView {
 public:
  /// Renames and matches; opens no file. `schema` may be null. All is borrowed.
  LocalView(const SavedEntry& saved, const std::vector<LiveTensor>& live, const Schema* schema,
            Loader& loader);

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
  std::optional<ParamState> read(const Match& match) const;
  StateTable take_optimizer(Dict<ParamState> params, const std::vector<Match>& matches) const;
  Entry take_whole() const;

  const SavedEntry& saved_;
  const std::vector<LiveTensor>& live_;
  const Schema* schema_;
  Loader& loader_;
  std::vector<std::string> new_names_;  // Of each item, after the renames.
  std::vector<LoadReport::Renamed> renamed_;
  std::vector<Match> matches_;
};

}  // namespace optstate::detail
