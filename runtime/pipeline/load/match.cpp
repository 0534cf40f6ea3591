#include "pipeline/load/match.hpp"

#include <algorithm>
#include <deque>
#include <map>

#include "pipeline/load/unmatched.hpp"

namespace optstate::detail {
namespace {

using Members = std::vector<std::size_t>;

Members as_set(Members members) {
  std::erase(members, kNoRow);
  if (!std::ranges::is_sorted(members)) std::ranges::sort(members);
  members.erase(std::ranges::unique(members).begin(), members.end());
  return members;
}

// State that runs across all parameters passes every shape check on a reordered model.
void check_order(const StateTable& saved, const LiveOptimizer& live,
                 const std::vector<std::size_t>& matches, Load& load) {
  Members saved_order;
  for (const StateTable::Group& group : saved.groups)
    saved_order.insert(saved_order.end(), group.rows.begin(), group.rows.end());
  Members live_order;
  for (const LiveOptimizer::Group& group : live.groups) {
    for (const std::size_t member : group.members) live_order.push_back(matches[member]);
  }
  if (saved.groups.empty()) {
    live_order = matches;
    for (std::size_t i = 0; i < saved.size(); ++i) saved_order.push_back(i);
  }
  if (saved_order == live_order) return;
  const auto [in_saved, in_live] = std::ranges::mismatch(saved_order, live_order);
  load.add(
      {.code = Code::wrong_groups,
       .message = c10::str(live.schema->kind(),
                           " state runs across all parameters, so they must "
                           "be the saved ones in the saved order; in place ",
                           in_saved - saved_order.begin(), " the file has ",
                           in_saved == saved_order.end() ? "no more" : saved.name(*in_saved))});
}

void report_regrouped(std::size_t group, const Members& members, const StateTable& saved,
                      const LiveOptimizer& live, const std::vector<std::size_t>& matches,
                      const std::vector<std::size_t>& saved_groups, Load& load) {
  std::string why = "is empty, and the file has no such group";
  if (!members.empty()) {
    const std::size_t home = saved_groups[matches[members.front()]];
    const std::string& first = live.params[members.front()].names.front();
    const auto stranger = std::ranges::find_if(
        members, [&](std::size_t m) { return saved_groups[matches[m]] != home; });
    if (stranger != members.end()) {
      why = "holds " + first + " and " + live.params[*stranger].names.front() +
            ", which the file has in different groups";
    } else if (home < saved.groups.size()) {
      why = c10::str("holds ", counted(members.size(), "parameter"), ", but the file's group with ",
                     first, " holds ", saved.groups[home].rows.size());
    } else {
      why = "holds " + first + ", which the file has in no group";
    }
  }
  load.add({.code = Code::wrong_groups, .path = {"param_groups", group}, .message = why});
}

// Options follow a group wherever it now stands, but a scheduler's lists do not.
void report_moved(const std::vector<Members>& sources, const StateTable& saved, Load& load) {
  const bool has_scheduler = load.run.is_scheduled(*load.current().member);
  const auto report = [&](Problem problem) {
    if (has_scheduler) problem.message += ", and its scheduler keeps state by position";
    if (has_scheduler && !load.options.allow_regrouping) {
      load.add(std::move(problem));
      load.hint = "build the groups as they were saved, or leave the scheduler out of this load";
    } else {
      load.note(problem);
    }
  };
  for (std::size_t group = 0; group < sources.size(); ++group) {
    if (sources[group].size() != 1 || sources[group].front() == group) continue;
    report({.code = Code::wrong_groups,
            .path = {"param_groups", group},
            .message = c10::str("is group ", sources[group].front(), " in the file")});
  }
  if (has_scheduler && sources.size() != saved.groups.size()) {
    report(mismatch(Code::wrong_groups, {}, "was saved with", counted(saved.groups.size(), "group"),
                    std::to_string(sources.size())));
  }
}

}  // namespace

std::vector<std::size_t> match_params(const StateTable& saved, const LiveOptimizer& live,
                                      Load& load) {
  Dict<std::size_t> by_alias;
  for (const auto& [row, details] : saved.details) {
    for (const std::string& alias : details.aliases) by_alias.insert(alias, row);
  }
  std::vector<std::size_t> matches(live.params.size(), kNoRow);
  std::vector<std::size_t> claimed_by(saved.size(), kNoRow);
  std::vector<std::string> missing;
  for (std::size_t i = 0; i < live.params.size(); ++i) {
    const std::span<const std::string> names = live.params[i].names;
    for (const std::string& name : names) {
      std::size_t found = saved.find(name, i);
      if (found == kNoRow) {
        if (!by_alias.contains(name)) continue;
        found = by_alias.at(name);
      }
      if (found == matches[i]) continue;
      if (matches[i] != kNoRow) {
        load.add({.code = Code::ambiguous,
                  .path = {name},
                  .message = "tied to " + names.front() + ", but the file holds the two apart"});
      } else if (claimed_by[found] != kNoRow) {
        load.add({.code = Code::ambiguous,
                  .path = {name},
                  .message = "tied to " + live.params[claimed_by[found]].names.front() +
                             " in the file, but not here"});
      }
      if (matches[i] == kNoRow) matches[i] = found;
      claimed_by[found] = i;
    }
    if (matches[i] == kNoRow) missing.push_back(names.front());
  }
  std::vector<std::string> unexpected;
  for (std::size_t i = 0; i < claimed_by.size(); ++i) {
    if (claimed_by[i] == kNoRow) unexpected.push_back(saved.name(i));
  }
  const std::size_t earlier_problems = load.problem_count();
  report_unmatched(missing, unexpected, {}, "the optimizer", /*suggest=*/true, load);
  if (rules_of(*live.schema).spec.ordered && load.problem_count() == earlier_problems) {
    check_order(saved, live, matches, load);
  }
  return matches;
}

std::vector<Members> match_groups(const StateTable& saved, const LiveOptimizer& live,
                                  const std::vector<std::size_t>& matches, Load& load) {
  std::vector<Members> sources(live.groups.size());
  if (saved.groups.empty()) return sources;
  Members live_position(saved.size(), kNoRow);
  for (std::size_t i = 0; i < matches.size(); ++i) {
    if (matches[i] != kNoRow) live_position[matches[i]] = i;
  }
  // Only parameters on both sides count. Groups with equal members, empty ones say, pair in order.
  std::map<Members, std::deque<std::size_t>> unpaired;
  for (std::size_t group = 0; group < saved.groups.size(); ++group) {
    Members members;
    for (const std::size_t row : saved.groups[group].rows) members.push_back(live_position[row]);
    Members shared = as_set(members);
    if (!shared.empty() || members.empty()) unpaired[std::move(shared)].push_back(group);
  }

  const bool strict = !load.options.allow_regrouping && saved.has_membership;
  const std::vector<std::size_t> saved_groups = saved.first_groups();
  for (std::size_t group = 0; group < live.groups.size(); ++group) {
    Members members = as_set(live.groups[group].members);
    std::erase_if(members, [&](std::size_t member) { return matches[member] == kNoRow; });
    if (members.empty() && !live.groups[group].members.empty()) continue;
    if (const auto twin = unpaired.find(members); twin != unpaired.end() && !twin->second.empty()) {
      sources[group] = {twin->second.front()};
      twin->second.pop_front();
      continue;
    }
    if (strict) report_regrouped(group, members, saved, live, matches, saved_groups, load);
    for (const std::size_t member : members)
      sources[group].push_back(saved_groups[matches[member]]);
    sources[group] = as_set(std::move(sources[group]));
    std::erase(sources[group], saved.groups.size());
  }
  if (strict && !unpaired[{}].empty()) {
    load.add({.code = Code::wrong_groups,
              .message = c10::str("it has ", counted(unpaired[{}].size(), "empty group"),
                                  " that the optimizer lacks")});
  }
  if (saved.has_membership && load.problem_count() == 0) report_moved(sources, saved, load);
  return sources;
}

}  // namespace optstate::detail
