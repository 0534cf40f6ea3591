#include "state/renaming.hpp"

#include <algorithm>
#include <unordered_set>

#include "state/failure.hpp"

namespace optstate {
namespace detail {
namespace {

std::string_view without_last_dot(std::string_view prefix) {
  if (prefix.ends_with('.')) prefix.remove_suffix(1);
  return prefix;
}

bool has_prefix(std::string_view name, std::string_view prefix) {
  return prefix.empty() ||
         (name.starts_with(prefix) && (name.size() == prefix.size() || name[prefix.size()] == '.'));
}

std::vector<std::string_view> segments_of(std::string_view name) {
  std::vector<std::string_view> segments;
  for (std::size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.')) {
    segments.push_back(name.substr(0, dot));
    name.remove_prefix(dot + 1);
  }
  segments.push_back(name);
  return segments;
}

// The prefix rule that turns `from` into `to` and keeps as many trailing segments as it can.
Rename rule_between(std::string_view from, std::string_view to) {
  while (!from.empty() && !to.empty()) {
    const std::size_t from_start = from.rfind('.') + 1;  // npos + 1 is 0.
    const std::size_t to_start = to.rfind('.') + 1;
    if (from.substr(from_start) != to.substr(to_start)) break;
    from = without_last_dot(from.substr(0, from_start));
    to = without_last_dot(to.substr(0, to_start));
  }
  return Rename::prefix(std::string(from), std::string(to));
}

template <class V, class K>
std::vector<LoadReport::Renamed> rename_keys(Dict<V, K>& entries, const Renames& rules,
                                             Problems& problems) {
  std::vector<LoadReport::Renamed> changes;
  if (rules.empty()) return changes;
  Dict<V, K> result;
  result.reserve(entries.size());
  std::vector<std::string_view> old_names;
  for (auto& [key, value] : entries) {
    const KeyView old(key);
    const std::string name = old.is_name ? renamed(old.name, rules) : "";
    if (result.insert(old.is_name ? K(name) : key, std::move(value))) {
      old_names.push_back(old.name);
      if (name != old.name) changes.push_back({std::string(old.name), name});
    } else {
      problems.push_back({.code = Code::ambiguous,
                          .path = {name},
                          .message = c10::str("both ", old_names[result.position(name)], " and ",
                                              old.name, " would get this name")});
    }
  }
  entries = std::move(result);
  return changes;
}

template <class T>
T renamed_or_thrown(T named, const Renames& rules) {
  Problems problems;
  apply_renames(named, rules, problems);
  if (!problems.empty()) throw Error("cannot rename", std::move(problems));
  return named;
}

}  // namespace

std::string renamed(std::string_view name, const Renames& rules) {
  std::string kept;
  for (std::size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.')) {
    const auto drops = [&](const Rename& rule) {
      return rule.is_drop() && without_last_dot(rule.from()) == name.substr(0, dot);
    };
    if (std::ranges::none_of(rules, drops)) kept += name.substr(0, dot + 1);
    name.remove_prefix(dot + 1);
  }
  kept += name;

  const Rename* best = nullptr;
  for (const Rename& rule : rules) {
    if (rule.is_drop() || !has_prefix(kept, without_last_dot(rule.from()))) continue;
    if (best == nullptr || rule.from().size() > best->from().size()) best = &rule;
  }
  if (best == nullptr) return kept;
  const std::size_t length = without_last_dot(best->from()).size();
  const std::string rest = kept.substr(std::min(kept.size(), length == 0 ? 0 : length + 1));
  const std::string head(without_last_dot(best->to()));
  return head.empty() || rest.empty() ? head + rest : head + "." + rest;
}

std::vector<LoadReport::Renamed> apply_renames(Map& entries, const Renames& rules,
                                               Problems& problems) {
  return rename_keys(entries, rules, problems);
}

std::vector<LoadReport::Renamed> apply_renames(StateDict& state, const Renames& rules,
                                               Problems& problems) {
  if (rules.empty()) return {};
  for (ParamGroup& group : state.groups) {
    for (std::string& name : group.params) name = renamed(name, rules);
  }
  for (auto& [name, param] : state.params) {
    for (std::string& alias : param.aliases) alias = renamed(alias, rules);
  }
  return rename_keys(state.params, rules, problems);
}

void assign_names(StateDict& state, const std::vector<std::string>& names) {
  if (names.size() != state.params.size()) {
    raise(mismatch(Code::wrong_groups, {}, "it has", counted(state.params.size(), "parameter"),
                   c10::str(names.size(), ", one for each name")));
  }
  for (ParamGroup& group : state.groups) {
    for (std::string& member : group.params) member = names.at(state.params.position(member));
  }
  Dict<ParamState> named;
  named.reserve(names.size());
  for (auto& [id, param] : state.params) {
    const std::string& name = names[named.size()];
    if (!named.insert(name, std::move(param)))
      fail(Code::ambiguous, "the name ", name, " is given twice");
  }
  state.params = std::move(named);
  state.has_names = true;
}

void name_by_options(StateDict& state, const std::vector<std::string>& live_names,
                     const LoadOptions& options) {
  if (options.names.empty() && !options.by_position && !state.params.empty()) {
    fail(Code::missing,
         "it has no parameter names; list them in the saved order in "
         "LoadOptions::names, or set LoadOptions::by_position to match by order");
  }
  assign_names(state, options.names.empty() && options.by_position ? live_names : options.names);
}

void rename_params(StateDict& state,
                   const std::function<std::string(const std::string&)>& function) {
  for (auto& [name, param] : std::exchange(state.params, {})) {
    param.aliases.clear();
    if (!state.params.insert(function(name), std::move(param)))
      raise({.code = Code::ambiguous,
             .path = {function(name)},
             .message = "two parameters have this name"});
  }
  for (ParamGroup& group : state.groups) {
    for (std::string& name : group.params) name = function(name);
  }
}

Renames suggest_rename(std::span<const std::string> missing,
                       std::span<const std::string> unexpected) {
  if (missing.empty() || unexpected.empty()) return {};
  // Candidates come from one saved name, and only the shortest few are tried, to stay linear.
  constexpr std::size_t kPrefixCandidates = 6;
  const std::string& sample = unexpected.front();
  Renames candidates;
  for (const std::string& name : missing) candidates.push_back(rule_between(sample, name));
  const std::size_t kept = std::min(kPrefixCandidates, candidates.size());
  std::ranges::partial_sort(
      candidates, candidates.begin() + static_cast<std::ptrdiff_t>(kept), {},
      [](const Rename& rule) { return rule.from().size() + rule.to().size(); });
  candidates.erase(candidates.begin() + kept, candidates.end());
  for (const std::string_view segment : segments_of(sample)) {
    if (candidates.size() < 4 * kPrefixCandidates) {
      candidates.insert(candidates.begin(), Rename::drop(std::string(segment)));
    }
  }

  const std::unordered_set<std::string_view> wanted(missing.begin(), missing.end());
  Renames best;
  std::ptrdiff_t most_fixed = 0;
  for (const Rename& candidate : candidates) {
    if (candidate.from() == sample) continue;  // Shares nothing with its target: a mere guess.
    const Renames rules = {candidate};
    const auto fixed = std::ranges::count_if(
        unexpected, [&](const std::string& name) { return wanted.contains(renamed(name, rules)); });
    if (fixed > most_fixed) {
      most_fixed = fixed;
      best = rules;
    }
  }
  return best;
}

std::string rename_text(const Rename& rule) {
  return escaped(rule.is_drop() ? "Rename::drop(\"" + rule.from() + "\")"
                                : "Rename::prefix(\"" + rule.from() + "\", \"" + rule.to() + "\")");
}

}  // namespace detail

Map rename(Map entries, const Renames& rules) {
  return detail::renamed_or_thrown(std::move(entries), rules);
}

StateDict rename(StateDict state, const Renames& rules) {
  return detail::renamed_or_thrown(std::move(state), rules);
}

}  // namespace optstate
