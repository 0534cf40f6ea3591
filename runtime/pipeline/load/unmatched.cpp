#include "pipeline/load/unmatched.hpp"

#include <numeric>
#include <unordered_map>
#include <unordered_set>

#include "expression/names.hpp"
#include "pipeline/entries/integer_keys.hpp"
#include "pipeline/load/pairing.hpp"
#include "schema/check_tensor.hpp"
#include "state/pieces.hpp"
#include "state/renaming.hpp"

namespace optstate::detail {
namespace {

Path path_under(Path parent, const std::string& name) {
  parent.emplace_back(name);
  return parent;
}

// As a disabled GradScaler has.
bool has_nothing_for_dcp(const Member& member, const Run& run) {
  if (member.about.role != Role::state || member.about.is_opaque) return false;
  bool is_empty = false;
  run.keeping_generators(member, [&] {
    is_empty = is_dropped_by_dcp(std::get<Value>(member.participant->capture({})));
  });
  return is_empty;
}

}  // namespace

void report_unmatched(const std::vector<std::string>& missing,
                      const std::vector<std::string>& unexpected, const Path& parent,
                      const std::string& target, bool suggest, Load& load) {
  const bool refuse_missing = !load.options.allow_missing && !missing.empty();
  const bool refuse_unexpected = !load.options.allow_unexpected && !unexpected.empty();
  if (refuse_missing)
    load.cures.insert(
        "to keep the live values of what the file lacks, use the option allow_missing");
  if (refuse_unexpected)
    load.cures.insert("to skip what only the file has, use the option allow_unexpected");
  if (suggest)
    load.name_matches.push_back({load.current().label, load.current().saved, missing, unexpected});
  // A rule pairs names only if it explains all of one side.
  std::unordered_map<std::string, std::string_view> by_new_name;
  if (suggest && refuse_missing) {
    const Renamer renamed(suggest_rename(missing, unexpected));
    for (const std::string& name : unexpected) by_new_name.emplace(renamed(name), name);
    const auto explained = std::ranges::count_if(
        missing, [&](const std::string& name) { return by_new_name.contains(name); });
    if (explained < std::min(std::ssize(missing), std::ssize(unexpected))) by_new_name.clear();
  }

  // Comparing two names takes the product of their lengths.
  constexpr double kMostSteps = 2e7;
  const auto letters = [](const std::vector<std::string>& names) {
    return std::transform_reduce(names.begin(), names.end(), 0.0, std::plus(),
                                 std::mem_fn(&std::string::size));
  };
  const bool compare_all = letters(missing) * letters(unexpected) <= kMostSteps;
  const auto reported = [&](const std::string& name) {
    return load.labelled(parent.empty() ? name : to_string(path_under(parent, name)));
  };
  std::unordered_set<std::string> paired;
  for (const std::string& name : missing) {
    if (!refuse_missing) {
      load.report.missing.push_back(reported(name));
      continue;
    }
    std::string similar;
    if (const auto found = by_new_name.find(name); found != by_new_name.end()) {
      similar = found->second;
    } else if (compare_all) {
      similar = expression::closest_name(name, unexpected);
    }
    if (!paired.insert(similar).second) similar.clear();
    load.add({.code = Code::missing,
              .path = path_under(parent, name),
              .message = (parent.empty() ? "not in the file" : "is not in the file") +
                         (similar.empty() ? "" : " (it has " + similar + ")"),
              .expected = name,
              .found = similar});
  }
  for (const std::string& name : unexpected) {
    if (!refuse_unexpected) {
      load.report.unexpected.push_back(reported(name));
    } else if (name.empty() || !paired.contains(name)) {
      load.add({.code = Code::unexpected,
                .path = path_under(parent, name),
                .message =
                    (parent.empty() ? "in the file, but not in " : "is in the file, but not in ") +
                    target,
                .found = name});
    }
  }
}

Value in_live_dtype(const Value& saved, at::ScalarType wanted, const Path& path, Load& load) {
  const at::ScalarType found = info_of(saved)->dtype;
  if (found == wanted) return saved;
  if (!load.options.allow_casts || !can_cast(found, wanted))
    raise(mismatch(Code::wrong_dtype, {}, "has dtype", dtype_name(found), dtype_name(wanted)));
  load.note(
      {.path = path, .message = "is cast from " + dtype_name(found) + " to " + dtype_name(wanted)});
  return cast(saved, wanted);
}

void report_unmatched_entries(const std::vector<const Member*>& members,
                              std::vector<std::string> unexpected, Load& load) {
  std::vector<std::string> missing;
  for (const Member* member : members) {
    const bool is_allowed = options_for(*member, load.options).allow_missing;
    if (!is_allowed && load.keys_may_be_text && has_nothing_for_dcp(*member, load.run)) continue;
    (is_allowed ? load.report.missing : missing).push_back(member->name);
  }
  if (const auto root = std::ranges::find(unexpected, kRootEntry); root != unexpected.end()) {
    *root = "(unnamed)";
    load.hint =
        "the file holds a single unnamed entry: load it with the function load(), or with "
        "load_entry()";
  }
  const bool allow_missing = std::exchange(load.options.allow_missing, false);
  report_unmatched(missing, unexpected, {}, "the checkpoint", /*suggest=*/false, load);
  load.options.allow_missing = allow_missing;
}

}  // namespace optstate::detail
