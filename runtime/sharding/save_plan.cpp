#include "sharding/save_plan.hpp"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "storage/posix/file.hpp"

namespace optstate::detail {
namespace {

using Replicas = RunLayout::Replicas;

void require_equal_options(const RunLayout& layout, const MergedGroups& merged) {
  Problems problems;
  for (const auto& [name, entry] : layout.entries) {
    const std::vector<MergedGroups::Group>& groups = merged.by_entry.at(name);
    for (const auto& [pair, if_unequal] : entry.overlapping_groups) {
      const auto [a, b] = pair;
      if (a != kNoGroup && b != kNoGroup && groups[a].options == groups[b].options) continue;
      for (const auto& problem : if_unequal) problems.push_back(problem.second);
    }
  }
  if (!problems.empty()) throw Error("", std::move(problems));
}

StateDict outline_of(const RunLayout::HeldEntry& entry,
                     const std::vector<MergedGroups::Group>& merged, std::size_t rank_count) {
  StateDict outline{.kind = entry.kind, .version = entry.version};
  std::vector<std::vector<std::string>> members(merged.size());
  for (const auto& [name, item] : entry.items) {
    if (item.group != kNoGroup) members[item.group].push_back(name);
    // Where ranks hold different parameters, their groups say nothing about the whole model's.
    if (item.holder_count < rank_count) outline.has_membership = false;
  }
  std::vector<std::size_t> order(merged.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t i) { return merged[i].number; });
  for (const std::size_t i : order) {
    // A group that is empty on its ranks counts only if no other rank has one of its number.
    if (!members[i].empty() ||
        std::ranges::count(merged, merged[i].number, &MergedGroups::Group::number) == 1)
      outline.groups.push_back({std::move(members[i]), merged[i].options});
  }
  return outline;
}

// What only one rank can write comes first; then the largest goes to the least busy holder.
class WriterChoice {
 public:
  WriterChoice(const RunLayout& layout, const Inbox<Fingerprints>& inbox, SavePlan::Orders& orders)
      : layout_(layout), orders_(orders), loads_(layout.own_bytes) {
    for (int rank = 0; rank < inbox.size(); ++rank)
      fingerprints_.push_back(inbox.from(rank).of_shared);
    for (const auto& [entry_name, entry] : layout.entries) {
      for (const auto& [name, item] : entry.items)
        compare(item, entry.split == Split::by_param, {}, {.path = {name}, .entry = entry_name});
      compare(entry.rest, false, entry.per, {.entry = entry_name});
    }
    std::ranges::stable_sort(equal_, std::greater(), &Replicas::bytes);
    for (const Replicas* const replicas : equal_) {
      const auto load_of = [&](const RunLayout::Holder& holder) { return loads_[holder.rank]; };
      choose(*replicas, *std::ranges::min_element(replicas->holders, {}, load_of));
    }
  }

  std::string parts_of(const RunLayout::HeldItem& item) const {
    PartList parts{item.parts};
    for (const Replicas& replicas : item.replicas) {
      c10::SmallVector<std::int64_t, 8> place(replicas.box.offsets.begin(),
                                              replicas.box.offsets.end());
      place.append(replicas.box.sizes.begin(), replicas.box.sizes.end());
      if (replicas.holders.size() == 1) {
        parts.add(replicas.holders[0].rank, place);
      } else {
        for (const int rank : writers_.at(&replicas)) parts.add(rank, place);
      }
    }
    return std::move(parts.bytes);
  }

 private:
  void compare(const RunLayout::HeldItem& item, bool is_param, const std::optional<PerRanks>& per,
               Problem problem) {
    const auto fingerprint = [&](const RunLayout::Holder& holder) {
      return fingerprints_[holder.rank].at(holder.position);
    };
    for (const Replicas& replicas : item.replicas) {
      if (replicas.holders.size() == 1) continue;
      const RunLayout::Holder& first = replicas.holders.front();
      const auto other = std::ranges::find_if(replicas.holders, [&](const auto& holder) {
        return fingerprint(holder) != fingerprint(first);
      });
      if (other == replicas.holders.end() || replicas.box.numel() == 0) {
        equal_.push_back(&replicas);
      } else if (is_param || item.shape) {
        problem.code = Code::ambiguous;
        problem.message = c10::str("differs between ranks ", first.rank, " and ", other->rank,
                                   item.shape ? ", which both hold " + box_text(replicas.box) : "");
        orders_.drifted.push_back(problem);
        choose(replicas, first);
      } else {
        std::unordered_map<std::int64_t, std::int64_t> first_in_place;
        for (const RunLayout::Holder& holder : replicas.holders) {
          const std::int64_t place = per ? per->places[holder.rank] : -1;
          const auto [earlier, is_first] = first_in_place.emplace(place, fingerprint(holder));
          if (place < 0 || is_first || earlier->second != fingerprint(holder))
            choose(replicas, holder);
        }
      }
    }
  }

  void choose(const Replicas& replicas, const RunLayout::Holder& holder) {
    writers_[&replicas].push_back(holder.rank);
    loads_[holder.rank] += replicas.bytes;
    orders_.replies[holder.rank].written.push_back(layout_.shared[holder.rank][holder.position]);
  }

  const RunLayout& layout_;
  SavePlan::Orders& orders_;
  Numbers loads_;
  std::vector<Numbers> fingerprints_;
  std::vector<const Replicas*> equal_;
  std::unordered_map<const Replicas*, std::vector<int>> writers_;
};

}  // namespace

std::vector<Offer::Reply> SavePlan::take_offers(const Inbox<Offer>& inbox) {
  const std::string earlier_pattern = std::exchange(groups_, {}).pattern();
  const std::string directory = inbox.from(0).directory;
  std::vector<std::string> known_plans;
  layouts_.resize(inbox.size());
  mesh_.clear();
  for (int rank = 0; rank < inbox.size(); ++rank) {
    Offer offer = inbox.from(rank);
    if (offer.directory != directory)
      fail(Code::usage, "rank 0 saves to '", directory, "', but rank ", rank, " to '",
           offer.directory, "'");
    if (offer.layout.empty() && offer.plan != name_) {
      *this = {};
      return {{.wants_layout = true}};
    }
    if (!offer.layout.empty()) {
      layouts_[rank] = std::move(offer.layout);
      joined_.reset();
    }
    groups_.add_rank(offer.options);
    add_dims(mesh_, offer.mesh);
    known_plans.push_back(std::move(offer.plan));
  }
  if (!joined_ || groups_.pattern() != earlier_pattern) {
    joined_.emplace(layouts_, groups_);
    name_ = random_suffix();
  }
  require_equal_options(*joined_, groups_);
  std::vector<Offer::Reply> replies;
  for (int rank = 0; rank < inbox.size(); ++rank)
    replies.push_back(
        {.plan = name_, .shared = known_plans[rank] == name_ ? Numbers() : joined_->shared[rank]});
  return replies;
}

SavePlan::Orders SavePlan::assign_writers(const Inbox<Fingerprints>& inbox,
                                          const std::string& id) const {
  const RunLayout& layout = joined_.value();
  Orders orders{.replies = std::vector<Fingerprints::Reply>(inbox.size(), {id})};
  const WriterChoice writers(layout, inbox, orders);
  for (const auto& [name, entry] : layout.entries) {
    const auto add = [&](const RunLayout::HeldItem& item) {
      return orders.index.add_item(item.aliases, item.shape, writers.parts_of(item));
    };
    Map items;
    for (const auto& [item_name, item] : entry.items) items.insert(item_name, add(item));
    orders.index.add_entry(
        name, entry.split, outline_of(entry, groups_.by_entry.at(name), layouts_.size()),
        std::move(items), entry.rest.holder_count > 0 ? add(entry.rest) : Value(), entry.per);
  }
  orders.index.mesh = mesh_;
  return orders;
}

}  // namespace optstate::detail
