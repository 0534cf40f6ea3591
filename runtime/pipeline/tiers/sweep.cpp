// Which files of a local folder make room for the next step.
#include <algorithm>

#include "pipeline/tiers/local_folder.hpp"

namespace optstate::detail {

Pin LocalFolder::pin(LocalStep step) {
  Pin pinned = std::make_shared<const LocalStep>(std::move(step));
  pins_.push_back(pinned);
  return pinned;
}

Location LocalFolder::spare_of(int origin) const {
  return root_ / ("rank-" + std::to_string(origin) + ".spare");
}

bool LocalFolder::holds(int origin) const {
  return origin == nodes_.rank() || std::ranges::binary_search(replicated_, origin);
}

// The ranks of a node do this at once, each to the files that it tends.
void LocalFolder::sweep(const std::function<bool(const LocalStep&)>& may_stay) {
  std::erase_if(pins_, [](const auto& each) { return each.expired(); });
  std::vector<LocalStep> expired = steps();
  for (const auto& each : pins_) {
    if (const Pin pinned = each.lock()) std::erase(expired, *pinned);
  }
  const auto has_own_file = [&](const LocalStep& step) {
    return std::ranges::count(files_of(step), nodes_.rank(), origin_of) > 0;
  };
  if (std::ranges::count_if(expired, has_own_file) > 1 && may_stay(expired.back()))
    expired.pop_back();

  for (const LocalStep& step : expired) {
    for (const std::string& name : files_of(step)) {
      const int origin = origin_of(name);
      const Location file = place_of(step) / name;
      if (nodes_.tends(origin))
        holds(origin) ? static_cast<void>(file.move_to(spare_of(origin))) : file.remove();
    }
    place_of(step).remove_directory_if_empty();
  }
  for (const std::string& name : root_.list()) {
    const int origin = origin_of(name);
    const bool is_left_over = origin >= 0 ? !holds(origin) : name.starts_with("mark-");
    if (is_left_over && nodes_.tends(origin)) (root_ / name).remove();
  }
  reused_.drop_removed();
}

bool LocalFolder::has_room_for(const LocalStep& like) const {
  if (spare_of(nodes_.rank()).is_taken()) return true;
  std::uint64_t needed = 0;
  for (const std::string& name : files_of(like))
    needed += (place_of(like) / name).file_size().value_or(0);
  std::error_code unknown;
  return std::filesystem::space(root_.path(), unknown).available > needed;
}

void LocalFolder::remove_step(const LocalStep& step) const {
  (place_of(step) / step.index_name()).remove();
  for (const std::string& name : files_of(step)) (place_of(step) / name).remove();
  place_of(step).remove_directory_if_empty();
}

}  // namespace optstate::detail
