#include "cli/weights.hpp"

#include <algorithm>

#include "state/tensor_info.hpp"
#include "state/walk.hpp"

namespace optstate::cli {
namespace {

bool is_dict_of_tensors(const detail::Entry& entry) {
  const Value* const value = std::get_if<Value>(&entry);
  const Map* const map = value != nullptr ? value->get_if<Map>() : nullptr;
  return map != nullptr && !map->empty() && std::ranges::all_of(*map, [](const auto& item) {
           return detail::info_of(item.second) ||
                  detail::key_text(item.first).starts_with("optstate_");
         });
}

// Entries with tensors among other values, and dicts of tensors inside one, such as `app.model`.
std::vector<std::string> doubtful_candidates(const detail::Document& document) {
  std::vector<std::string> paths;
  for (const auto& [name, entry] : document) {
    const Value* const value = std::get_if<Value>(&entry);
    if (value == nullptr || !value->is<Map>() || detail::is_implicit_entry(name)) continue;
    const auto is_tensor = [](const auto& item) {
      return detail::info_of(item.second).has_value();
    };
    if (std::ranges::any_of(value->as<Map>(), is_tensor)) paths.push_back(name);
    for (const auto& [key, item] : value->as<Map>()) {
      if (is_dict_of_tensors(item)) paths.push_back(name + "." + detail::key_text(key));
    }
  }
  return paths;
}

}  // namespace

Map weights_in(const detail::Document& document, const Arguments& arguments) {
  std::vector<std::string> candidates;
  Map on_top;
  for (const auto& [name, entry] : document) {
    const Value* const value = std::get_if<Value>(&entry);
    if (value != nullptr && detail::info_of(*value)) on_top.insert(name, *value);
    if (!detail::is_implicit_entry(name) && is_dict_of_tensors(entry)) candidates.push_back(name);
  }
  const std::vector<std::string> doubtful = doubtful_candidates(document);
  const bool has_dotted_names = std::ranges::any_of(
      on_top, [](const auto& item) { return item.first.name().find('.') != std::string::npos; });
  if (has_dotted_names || (!on_top.empty() && candidates.empty() && doubtful.empty())) {
    arguments.note("only the tensors at the top level are used");
    return on_top;
  }
  if (candidates.size() > 1)
    detail::fail(Code::ambiguous,
                 "choose the weights with --key: ", detail::last_ones_joined(candidates));
  const Value* const found = std::get_if<Value>(
      document.find(candidates.empty() ? detail::kRootEntry : candidates.front()));
  if (found == nullptr || !found->is<Map>())
    detail::fail(Code::missing, "it is no dict of tensors; name the weights with --key",
                 doubtful.empty() ? "" : ": " + detail::last_ones_joined(doubtful));
  if (!candidates.empty() && !candidates.front().empty())
    arguments.note("only " + detail::escaped(candidates.front()) + " is used");
  Map weights;
  for (const auto& [key, value] : found->as<Map>()) {
    if (detail::info_of(value) || !detail::key_text(key).starts_with("optstate_"))
      weights.insert(key, value);
  }
  return weights;
}

}  // namespace optstate::cli
