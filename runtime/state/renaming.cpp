#include "state/renaming.hpp"

#include <algorithm>
#include <iomanip>
#include <sstream>
#include <unordered_set>

#include "state/failure.hpp"
#include "state/walk.hpp"

namespace optstate {
namespace detail {
namespace {

std::string_view without_last_dot(std::string_view prefix) {
  if (prefix.ends_with('.')) prefix.remove_suffix(1);
  return prefix;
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

Problem collision(const std::string& name, std::string_view first, std::string_view second) {
  return {.code = Code::ambiguous,
          .path = {name},
          .message = c10::str("both ", first, " and ", second, " would get this name")};
}

}  // namespace

Renamer::Renamer(const Renames& rules) : has_rules_(!rules.empty()) {
  for (const Rename& rule : rules) {
    std::string from(without_last_dot(rule.from()));
    if (rule.is_pattern() && (from + rule.to()).find('*') != std::string::npos) {
      patterns_.add(Rename::pattern(from, std::string(without_last_dot(rule.to()))));
      continue;
    }
    rule.is_drop() ? dropped_.insert(std::move(from), true)
                   : prefixes_.insert(std::move(from), std::string(without_last_dot(rule.to())));
  }
}

void Renamer::see_through_wrappers(std::function<NamedTensors()> live, bool in_live,
                                   bool in_saved) {
  live_ = std::move(live);
  is_live_wrapped_ = in_live;
  may_saved_be_wrapped_ = in_saved;
}

bool Renamer::looks_for(std::string_view name) const {
  return has_wrapper_segment(name) ? may_saved_be_wrapped_ : is_live_wrapped_;
}

bool Renamer::may_change(std::string_view name) const { return has_rules_ || looks_for(name); }

std::string Renamer::operator()(std::string_view name) const {
  std::string renamed = has_rules_ ? by_rules(name) : std::string(name);
  if (!looks_for(renamed)) return renamed;
  if (!live_names_) live_names_.emplace(live_());
  return live_names_->match(renamed);
}

std::string Renamer::by_rules(std::string_view name) const {
  std::string kept;
  for (std::size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.')) {
    if (!dropped_.contains(name.substr(0, dot))) kept += name.substr(0, dot + 1);
    name.remove_prefix(dot + 1);
  }
  kept += name;
  const std::optional<NamePatterns::Match> pattern = patterns_.match(kept);
  for (std::string_view prefix = kept;;) {
    if (pattern && prefix.size() < pattern->length)
      return pattern->replacement + kept.substr(pattern->length);
    if (const std::string* head = prefixes_.find(prefix)) {
      const std::string rest =
          kept.substr(std::min(kept.size(), prefix.empty() ? 0 : prefix.size() + 1));
      return head->empty() || rest.empty() ? *head + rest : *head + "." + rest;
    }
    if (prefix.empty()) return kept;
    prefix = without_last_dot(prefix.substr(0, prefix.rfind('.') + 1));
  }
}

std::vector<LoadReport::Renamed> apply_renames(Map& entries, const Renamer& renamed,
                                               Problems& problems) {
  std::vector<LoadReport::Renamed> changes;
  const auto may_change = [&](const auto& item) {
    return renamed.may_change(KeyView(item.first).name);
  };
  if (std::ranges::none_of(entries, may_change)) return changes;
  Map result;
  result.reserve(entries.size());
  result.subclass = entries.subclass;
  std::vector<std::string_view> old_names;
  for (auto& [key, value] : entries) {
    const KeyView old(key);
    const std::string name = old.is_name ? renamed(old.name) : "";
    if (result.insert(old.is_name ? Key(name) : key, std::move(value))) {
      old_names.push_back(old.name);
      if (name != old.name) changes.push_back({std::string(old.name), name});
    } else {
      problems.push_back(collision(name, old_names[result.position(name)], old.name));
    }
  }
  entries = std::move(result);
  return changes;
}

std::vector<LoadReport::Renamed> apply_renames(StateTable& state, const Renamer& renamed,
                                               Problems& problems) {
  std::vector<LoadReport::Renamed> changes;
  bool may_change = false;
  for (std::size_t row = 0; row < state.size() && !may_change; ++row)
    may_change = renamed.may_change(state.name(row));
  if (!may_change) return changes;
  std::vector<std::string> names;
  for (std::size_t row = 0; row < state.size(); ++row) {
    names.push_back(renamed(state.name(row)));
    if (names.back() != state.name(row)) changes.push_back({state.name(row), names.back()});
  }
  for (auto& [row, details] : state.details) {
    for (std::string& alias : details.aliases) alias = renamed(alias);
  }
  if (state.set_names(names) == kNoRow) return changes;
  Dict<std::size_t> owners;
  for (std::size_t row = 0; row < names.size(); ++row) {
    if (!owners.insert(names[row], row))
      problems.push_back(collision(names[row], state.name(owners.at(names[row])), state.name(row)));
  }
  return {};
}

Map renamed_parts(const Map& by_part, const Renamer& renamed) {
  Map out;
  for (const auto& [key, value] : by_part) {
    const std::string part = key_text(key);
    const std::string inside = renamed(part.empty() ? "_" : part + "._");
    out[inside.substr(0, std::max<std::size_t>(inside.size(), 2) - 2)] = value;
  }
  return out;
}

void assign_names(StateTable& state, const std::vector<std::string>& names) {
  if (names.size() != state.size()) {
    raise(mismatch(Code::wrong_groups, {}, "it has", counted(state.size(), "parameter"),
                   c10::str(names.size(), ", one for each name")));
  }
  if (const std::size_t row = state.set_names(names); row != kNoRow)
    fail(Code::ambiguous, "the name ", names[row], " is given twice");
  state.has_names = true;
}

void name_by_options(StateTable& state, const std::vector<std::string>& live_names,
                     const LoadOptions& options) {
  if (options.names.empty() && !options.by_position && state.size() > 0) {
    fail(Code::missing,
         "it has no parameter names; list them in the saved order in "
         "the option names, or set by_position to match by order");
  }
  assign_names(state, options.names.empty() && options.by_position ? live_names : options.names);
}

void rename_params(StateTable& state,
                   const std::function<std::string(const std::string&)>& function) {
  std::vector<std::string> names;
  for (std::size_t row = 0; row < state.size(); ++row) names.push_back(function(state.name(row)));
  if (const std::size_t row = state.set_names(names); row != kNoRow)
    raise({.code = Code::ambiguous,
           .path = {names[row]},
           .message = "two parameters have this name"});
  for (auto& [row, details] : state.details) details.aliases.clear();
}

Renames suggest_rename(std::span<const std::string> missing,
                       std::span<const std::string> unexpected) {
  // Trying a rule takes its length times the name's, and nobody would copy one so long.
  constexpr std::size_t kLongestSample = 2000;
  if (missing.empty() || unexpected.empty() || unexpected.front().size() > kLongestSample)
    return {};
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
  const auto likeness = [&](const std::string& name) {
    return (std::ranges::mismatch(name, sample).in1 - name.begin()) +
           (std::mismatch(name.rbegin(), name.rend(), sample.rbegin(), sample.rend()).first -
            name.rbegin());
  };
  std::ranges::move(patterns_between(sample, *std::ranges::max_element(missing, {}, likeness)),
                    std::back_inserter(candidates));

  const std::unordered_set<std::string_view> wanted(missing.begin(), missing.end());
  Renames best;
  std::ptrdiff_t most_fixed = 0;
  for (const Rename& candidate : candidates) {
    if (candidate.from() == sample) continue;  // Shares nothing with its target: a mere guess.
    const Renamer renamed({candidate});
    const auto fixed = std::ranges::count_if(
        unexpected, [&](const std::string& name) { return wanted.contains(renamed(name)); });
    if (fixed > most_fixed) {
      most_fixed = fixed;
      best = {candidate};
    }
  }
  return best;
}

std::string rename_text(const Rename& rule) {
  std::ostringstream text;
  text << (rule.is_drop() ? "drop(" : (rule.is_pattern() ? "pattern(" : "prefix("))
       << std::quoted(rule.from());
  if (!rule.is_drop()) text << ", " << std::quoted(rule.to());
  return escaped(text.str() + ")");
}

}  // namespace detail

Map rename(Map entries, const Renames& rules) {
  Problems problems;
  detail::apply_renames(entries, detail::Renamer(rules), problems);
  if (!problems.empty()) throw Error("cannot rename", std::move(problems));
  return entries;
}

StateDict rename(StateDict state, const Renames& rules) {
  // Not through a table: a caller may rename a state whose groups list absent parameters.
  Map names;
  for (const auto& entry : state.params) names.insert(entry.first, {});
  names = rename(std::move(names), rules);
  const detail::Renamer renamed(rules);
  auto name = names.begin();
  for (auto& [old_name, param] : std::exchange(state.params, {})) {
    for (std::string& alias : param.aliases) alias = renamed(alias);
    state.params.insert((name++)->first.name(), std::move(param));
  }
  for (ParamGroup& group : state.groups) {
    for (std::string& member : group.params) member = renamed(member);
  }
  return state;
}

}  // namespace optstate
