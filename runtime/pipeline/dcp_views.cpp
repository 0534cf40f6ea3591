#include "pipeline/dcp_views.hpp"

#include "formats/dcp/dcp_ranks.hpp"
#include "formats/sharded/sharded_files.hpp"

namespace optstate::detail {
namespace {

bool has_key(const Document& document, const std::string& key) {
  const Value* const root = std::get_if<Value>(document.find(kRootEntry));
  return root != nullptr && root->is<Map>() ? root->as<Map>().contains(key)
                                            : document.contains(key);
}

bool has_values_of_each_rank(const IndexEntry& entry) {
  return (entry.split == Split::not_at_all && entry.rest->is_per_rank()) ||
         std::ranges::any_of(entry.items, &Item::is_per_rank, &Dict<Item>::value_type::second);
}

}  // namespace

Opened in_best_view(Opened opened, const Run& run, const LoadOptions& options) {
  std::optional<Opened> sharded = as_written_by_ranks(opened);
  if (!sharded) return opened;
  const Index index = index_in(sharded->document);
  const auto fits = [&](const Member& member) {
    const std::optional<std::string> key = member.own_options().key;
    const IndexEntry* const saved = index.entries.find(member.name);
    if (!member.loads || member.is_implicit) return true;
    if (saved == nullptr)
      return !key && member.about.role != Role::module && !has_key(opened.document, member.name);
    return saved->split == member.split() || (is_tree(saved->split) && is_tree(member.split()));
  };
  if (options.key ? index.entries.contains(*options.key) : std::ranges::all_of(run.members, fits))
    return *std::move(sharded);
  for (const auto& [name, entry] : index.entries) {
    if (!is_implicit_entry(name) && !is_among(name, options.skip) && has_values_of_each_rank(entry))
      run.warn({}, name +
                       " differed between the ranks that saved it, and DCP's keys have only the "
                       "first one's; to get each rank's own, load with the entries that saved it");
  }
  return opened;
}

}  // namespace optstate::detail
