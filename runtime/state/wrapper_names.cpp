#include "state/wrapper_names.hpp"

#include <algorithm>
#include <array>

namespace optstate::detail {
namespace {

constexpr std::array<std::string_view, 4> kSegments = {
    "module.", "_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module."};

std::string holder_of(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }

}  // namespace

bool has_wrapper_segment(std::string_view name) {
  return name.find("mod") != std::string_view::npos && without_wrappers(name).size() < name.size();
}

std::string without_wrappers(std::string_view name) {
  std::string bare;
  for (std::size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.')) {
    if (std::ranges::count(kSegments, name.substr(0, dot + 1)) == 0)
      bare += name.substr(0, dot + 1);
    name.remove_prefix(dot + 1);
  }
  return bare += name;
}

void LiveNames::Index::add(const std::string& name) {
  if (exact.insert(name, name)) by_bare_name[without_wrappers(name)].push_back(name);
}

const std::string* LiveNames::Index::find(const std::string& name) const {
  if (exact.contains(name)) return exact.find(name);
  const std::vector<std::string>* const alike = by_bare_name.find(without_wrappers(name));
  return alike != nullptr && alike->size() == 1 ? alike->data() : nullptr;
}

LiveNames::LiveNames(const NamedTensors& live) {
  holders_.add("");
  for (const auto& item : live.items) {
    tensors_.add(item.first);
    for (std::size_t dot = 0; (dot = item.first.find('.', dot) + 1) > 0;)
      holders_.add(item.first.substr(0, dot));
  }
}

std::string LiveNames::match(const std::string& saved) const {
  if (const std::string* const name = tensors_.find(saved)) return *name;
  const std::string holder = holder_of(saved);
  const std::string* const own = holders_.find(holder);
  return own != nullptr ? *own + saved.substr(holder.size()) : saved;
}

}  // namespace optstate::detail
