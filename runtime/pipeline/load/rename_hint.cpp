#include "pipeline/load/rename_hint.hpp"

#include <algorithm>
#include <set>

#include "state/renaming.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

std::vector<std::string> names_in_entry(const Entry& entry) {
  std::vector<std::string> names;
  if (const auto* state = std::get_if<StateTable>(&entry)) {
    for (std::size_t row = 0; row < state->size(); ++row) names.push_back(state->name(row));
  } else {
    for (const auto& item : std::get<Value>(entry).as<Map>()) names.push_back(key_text(item.first));
  }
  return names;
}

// Rules apply to the names in the file, not to those that earlier rules gave.
class FileNames {
 public:
  explicit FileNames(const LoadReport& report) {
    for (const auto& [from, to] : report.renamed) originals_.insert(to, from);
  }

  std::string of(const NameMatch& match, const std::string& name) const {
    const std::string prefix = match.label.empty() ? "" : match.label + "/";
    const std::string* const original = originals_.find(prefix + name);
    return original == nullptr ? name : original->substr(prefix.size());
  }

 private:
  Dict<std::string> originals_;
};

bool would_match(const NameMatch& match, const Renamer& renamed, const FileNames& in_file,
                 const LoadOptions& options) {
  std::set<std::string> missing(match.missing.begin(), match.missing.end());
  const std::set<std::string> unexpected(match.unexpected.begin(), match.unexpected.end());
  std::set<std::string> results;
  for (const std::string& name : names_in_entry(*match.saved)) {
    const std::string result = renamed(in_file.of(match, name));
    const bool fits = unexpected.contains(name)
                          ? missing.erase(result) > 0 || options.allow_unexpected
                          : result == name;
    if (!fits || !results.insert(result).second) return false;
  }
  return missing.empty() || options.allow_missing;
}

}  // namespace

std::string rename_hint(const std::vector<NameMatch>& matches, const LoadOptions& options,
                        const LoadReport& report, Language language) {
  constexpr std::size_t kMostRules = 8;
  const auto is_mixed_up = [](const NameMatch& match) {
    return !match.missing.empty() && !match.unexpected.empty();
  };
  const auto first = std::ranges::find_if(matches, is_mixed_up);
  // With ranks the renames were applied to global names, and the matches have local ones.
  const bool was_localized = options.renames.empty() && !report.renamed.empty();
  if (first == matches.end() || was_localized || options.renames.size() >= kMostRules ||
      (options.allow_missing && options.allow_unexpected))
    return {};
  const FileNames in_file(report);
  std::vector<std::string> unexpected;
  for (const std::string& name : first->unexpected) unexpected.push_back(in_file.of(*first, name));
  for (const std::vector<std::string>* names : {&first->unexpected, &std::as_const(unexpected)}) {
    Renames rules = suggest_rename(first->missing, *names);
    if (rules.empty()) continue;
    std::ranges::copy_if(options.renames, std::back_inserter(rules),
                         [added = rules.front()](const Rename& rule) {
                           return rule.from() != added.from() || rule.is_drop() != added.is_drop();
                         });
    const Renamer renamed(rules);
    if (!std::ranges::all_of(matches, [&](const NameMatch& match) {
          return would_match(match, renamed, in_file, options);
        }))
      continue;
    const bool is_cpp = language == Language::cpp;
    std::string text;
    for (const Rename& rule : rules)
      text += c10::str(text.empty() ? "" : ", ", is_cpp ? "optstate::Rename::" : "optstate.Rename.",
                       rename_text(rule));
    return is_cpp ? "load with {.renames = {" + text + "}}" : "load with renames=[" + text + "]";
  }
  return {};
}

}  // namespace optstate::detail
