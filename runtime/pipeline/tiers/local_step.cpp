#include "pipeline/tiers/local_step.hpp"

#include <algorithm>
#include <charconv>
#include <sstream>

#include "formats/sharded/sharded_files.hpp"
#include "pipeline/rotation/step_names.hpp"
#include "state/failure.hpp"

namespace optstate::detail {

std::optional<LocalStep> LocalStep::named(const std::string& name) {
  std::string words = name.substr(name.find('-') + 1);
  std::ranges::replace(words, '.', ' ');
  std::istringstream in(words);
  in.imbue(std::locale::classic());
  LocalStep found;
  std::apply([&](auto&... field) { (in >> ... >> field); }, fields(found));
  return in && found.step >= 0 && found.name() == name ? std::optional(found) : std::nullopt;
}

std::string LocalStep::name() const {
  std::string text = name_of({step});
  text.erase(text.find('.'));
  for (const std::int64_t number : {serial, rank_count, tolerated})
    text += "." + std::to_string(number);
  return text + "." + branch + "." + run;
}

std::string LocalStep::index_name() const {
  return rank_count == 0 ? "rank-0.optstate" : kShardManifest;
}

int origin_of(const std::string& file_name) {
  constexpr std::string_view kStart = "rank-";
  int rank = -1;
  if (file_name.starts_with(kStart))
    std::from_chars(&file_name[kStart.size()], file_name.data() + file_name.size(), rank);
  return rank;
}

}  // namespace optstate::detail
