#include "sharding/claims.hpp"

#include "sharding/box_rows.hpp"

namespace optstate::detail {
namespace {

struct ClaimedItem {
  bool is_taken_whole = false;
  bool has_several_shapes = false;  // Some rank then finds that its own is not the saved one.
  c10::DimVector shape{};
  std::optional<BoxRows> boxes{};
};

void add_claims(at::IntArrayRef rest, int rank_count, std::vector<ClaimedItem>& items) {
  while (!rest.empty()) {
    ClaimedItem& item = items.at(rest.at(0));
    if (rest.at(1) < 0) {
      item.is_taken_whole = true;
      rest = rest.slice(2);
      continue;
    }
    const auto dims = static_cast<std::size_t>(rest[1]);
    if (!item.boxes) {
      item.shape = rest.slice(2, dims);
      item.boxes.emplace(dims, 0).reserve(rank_count);
    }
    if (rest.slice(2, dims).equals(item.shape)) {
      item.boxes->add(rest.slice(2 + dims, 2 * dims), {});
    } else {
      item.has_several_shapes = true;
    }
    rest = rest.slice(2 + (3 * dims));
  }
}

EntryCover cover_of_entry(const std::string& name, const std::vector<ClaimedItem>& items,
                          bool allow_gaps) {
  EntryCover cover{name};
  for (std::int64_t i = 0; i < std::ssize(items); ++i) {
    const ClaimedItem& item = items[i];
    if (!item.is_taken_whole && !item.boxes) cover.unclaimed.push_back(i);
    if (!item.boxes || item.has_several_shapes) continue;
    const std::optional<std::string> fault = item.boxes->tiling_fault_in(item.shape);
    if (!fault || ((allow_gaps || item.is_taken_whole) && fault->starts_with("a gap"))) continue;
    cover.faulty.push_back(i);
    cover.faults.push_back(*fault);
  }
  return cover;
}

}  // namespace

Claim::Reply cover_of(const Inbox<Claim>& inbox, bool allow_gaps) {
  Dict<std::vector<ClaimedItem>> entries;
  std::string checkpoint;
  Claim::Reply reply;
  for (int rank = 0; rank < inbox.size(); ++rank) {
    const Claim claim = inbox.from(rank);
    if (rank == 0) checkpoint = claim.checkpoint;
    if (claim.checkpoint != checkpoint)
      fail(Code::busy, "ranks 0 and ", rank,
           " opened different checkpoints; give all ranks one path, in storage that they share");
    add_dims(reply.mesh, claim.mesh);
    for (const EntryClaims& entry : claim.entries) {
      entries[entry.name].resize(entry.item_count);
      add_claims(entry.claims, inbox.size(), entries.at(entry.name));
    }
  }
  for (const auto& [name, items] : entries)
    reply.covers.push_back(cover_of_entry(name, items, allow_gaps));
  return reply;
}

}  // namespace optstate::detail
