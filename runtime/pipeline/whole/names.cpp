#include "pipeline/whole/names.hpp"

#include <c10/util/flat_hash_map.h>

#include <algorithm>

#include "state/wrapper_names.hpp"

namespace optstate::detail {
namespace {

constexpr const char* kUnnamed = "(unnamed).";

struct NamingModule {
  std::string entry;
  ska::flat_hash_map<const void*, std::string> names{};
  std::size_t held = 0;  // Of the optimizer's parameters.
};

// The one that holds the most comes first, whatever the order in which they were added.
std::vector<NamingModule> modules_for(const Member& optimizer, const std::vector<Member>& members) {
  std::vector<NamingModule> modules;
  for (const Member& member : members) {
    if (member.about.role != Role::module || member.is_implicit) continue;
    NamingModule& module = modules.emplace_back(NamingModule{member.name});
    NamedTensors parameters = member.about.parameters();
    module.names.reserve(parameters.items.size());
    for (auto& [name, tensor] : parameters.items)
      module.names.emplace(tensor.unsafeGetTensorImpl(), std::move(name));
    for (const auto& param : optimizer.about.to_name)
      module.held += module.names.count(param.first.unsafeGetTensorImpl());
  }
  std::ranges::sort(modules, [](const NamingModule& a, const NamingModule& b) {
    return std::tuple(b.held, b.names.size(), a.entry) <
           std::tuple(a.held, a.names.size(), b.entry);
  });
  return modules;
}

}  // namespace

std::vector<std::vector<std::string>> names_from_modules(const Member& optimizer,
                                                         const std::vector<Member>& members) {
  const std::vector<NamingModule> modules = modules_for(optimizer, members);
  const auto holder_of = [&](const at::Tensor& param) {
    return std::ranges::find_if(modules, [&](const NamingModule& module) {
      return module.names.count(param.unsafeGetTensorImpl()) > 0;
    });
  };
  const bool spans_modules = std::ranges::any_of(optimizer.about.to_name, [&](const auto& param) {
    return holder_of(param.first) != modules.end() && holder_of(param.first) != modules.begin();
  });
  std::vector<std::vector<std::string>> all;
  std::size_t unnamed = 0;
  for (const auto& [param, own] : optimizer.about.to_name) {
    std::vector<std::string>& names = all.emplace_back(own);
    const auto holder = holder_of(param);
    if (holder == modules.end()) {
      if (names.empty() && !modules.empty()) names.push_back(kUnnamed + std::to_string(unnamed++));
      continue;
    }
    const std::string& in_module = holder->names.at(param.unsafeGetTensorImpl());
    if (names.empty()) names.push_back(spans_modules ? holder->entry + "." + in_module : in_module);
    for (std::string& name : std::span(names).first(own.size())) {
      const std::string bare = without_wrappers(name);
      // The module's own name shows whether such a segment is a wrapper's.
      if (!has_wrapper_segment(in_module)) name = bare;
      if (bare == without_wrappers(in_module)) name = in_module;
    }
  }
  return all;
}

bool is_positional_name(const std::string& name) { return name.starts_with(kUnnamed); }

}  // namespace optstate::detail
