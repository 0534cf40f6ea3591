#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "optstate/error.hpp"
#include "optstate/options.hpp"
#include "optstate/report.hpp"
#include "state/name_patterns.hpp"
#include "state/state_table.hpp"
#include "state/wrapper_names.hpp"

namespace optstate::detail {

/// Rules, indexed so that renaming a name takes time in its length and not in their number.
class Renamer {
 public:
  explicit Renamer(const Renames& rules);
  std::string operator()(std::string_view name) const;

  /// After the rules, a name becomes the live one from which it differs only by wrappers. The
  /// first flag says whether live names have such segments, and the second whether saved ones may.
  void see_through_wrappers(std::function<NamedTensors()> live, bool in_live, bool in_saved);
  /// Cheap.
  bool may_change(std::string_view name) const;

 private:
  std::string by_rules(std::string_view name) const;
  bool looks_for(std::string_view name) const;

  bool has_rules_;
  Dict<bool> dropped_;
  Dict<std::string> prefixes_;
  NamePatterns patterns_;
  std::function<NamedTensors()> live_;
  bool is_live_wrapped_ = false;
  bool may_saved_be_wrapped_ = false;
  mutable std::optional<LiveNames> live_names_;
};

/// Each lists what it changed. Names that would collide become problems; a map then loses one of
/// them, and a table keeps all its old names.
std::vector<LoadReport::Renamed> apply_renames(Map& entries, const Renamer& renamed,
                                               Problems& problems);
std::vector<LoadReport::Renamed> apply_renames(StateTable& state, const Renamer& renamed,
                                               Problems& problems);

/// A module's `_metadata`, or the like, under its new names. Its keys are paths of submodules, and
/// the empty one is the module itself.
Map renamed_parts(const Map& by_part, const Renamer& renamed);

/// Gives names to a state that has only ids. Throws Error unless there is one for each parameter,
/// all different.
void assign_names(StateTable& state, const std::vector<std::string>& names);

/// As assign_names(), with the names that the options list, or `live_names` under `by_position`.
void name_by_options(StateTable& state, const std::vector<std::string>& live_names,
                     const LoadOptions& options);

/// Gives each parameter the name that `function` returns. Drops its aliases.
void rename_params(StateTable& state,
                   const std::function<std::string(const std::string&)>& function);

/// The rule that turns the most `unexpected` names into `missing` ones; none if no rule helps.
Renames suggest_rename(std::span<const std::string> missing,
                       std::span<const std::string> unexpected);

/// As a call, without its class.
std::string rename_text(const Rename& rule);

}  // namespace optstate::detail
