#include "sharding/save_plan.hpp"

#include <algorithm>
#include <numeric>

#include "sharding/message.hpp"
#include "state/failure.hpp"
#include "state/tensor_info.hpp"

namespace optstate::detail {
namespace {

constexpr std::size_t kNoGroup = -1;

std::string layout_text(const std::optional<c10::DimVector>& shape) {
  return shape ? "a shard of " + shape_text(*shape) : "not declared a shard";
}

}  // namespace

template <class Visit>
void SavePlan::visit_items(Visit visit) {
  for (auto& [entry_name, planned] : entries_) {
    for (auto& [name, item] : planned.items)
      visit(Problem{.path = {name}, .entry = entry_name}, planned, item);
    visit(Problem{.entry = entry_name}, planned, planned.rest);
  }
  if (!problems_.empty()) throw Error("", std::move(problems_));
}

// Groups of different ranks are one if they have the same number and the same options.
std::vector<std::size_t> SavePlan::merge_groups(PlannedEntry& planned, const List& options) {
  std::vector<ParamGroup>& groups = planned.entry.outline.groups;
  std::vector<std::size_t> merged;
  for (const Value& own : options) {
    std::size_t i = 0;
    while (i < groups.size() &&
           (planned.group_numbers[i] != merged.size() || groups[i].options != own.as<Map>()))
      ++i;
    if (i == groups.size()) {
      groups.push_back({.options = own.as<Map>()});
      planned.group_numbers.push_back(merged.size());
    }
    merged.push_back(i);
  }
  merged.push_back(kNoGroup);
  return merged;
}

void SavePlan::add_rank(const Value& description) {
  units_.emplace_back();
  for (const Value& value : description.as<List>()) {
    const Map& described = value.as<Map>();
    const auto& name = described.at("name").as<std::string>();
    const IndexEntry own{.split = static_cast<Split>(described.at("split").as<std::int64_t>()),
                         .outline = {.kind = described.at("kind").as<std::string>(),
                                     .version = described.at("version").as<std::int64_t>()}};
    entries_.insert(name, {own});
    PlannedEntry& planned = entries_.at(name);
    const IndexEntry& first = planned.entry;
    if (first.split != own.split || first.outline.kind != own.outline.kind ||
        first.outline.version != own.outline.version) {
      raise(
          {.code = Code::wrong_type,
           .message = c10::str("rank ", units_.size() - 1,
                               " saves another kind of thing under this "
                               "name than the ranks before it; give each kind an entry of its own"),
           .entry = name});
    }
    add_units(described, planned);
  }
}

void SavePlan::add_units(const Map& described, PlannedEntry& planned) {
  const auto rank = static_cast<int>(units_.size() - 1);
  const std::vector<std::size_t> groups = merge_groups(planned, described.at("options").as<List>());
  const std::vector<std::int64_t> numbers = unpacked(described.at("numbers"));
  at::IntArrayRef rest(numbers);
  const auto take = [&](std::size_t count) {
    return std::exchange(rest, rest.slice(count)).slice(0, count);
  };
  for (const Value& listed : described.at("names").as<List>()) {
    const List& names = listed.as<List>();
    const at::IntArrayRef head = take(3);  // Bytes, group and dimensions.
    const auto dims = static_cast<std::size_t>(std::max<std::int64_t>(head[2], 0));
    const auto shape = head[2] < 0 ? std::nullopt : std::optional(c10::DimVector(take(dims)));
    const at::IntArrayRef place = take(2 * dims);
    const std::size_t group = groups.at(head[1]);
    PlannedItem& item = names.empty() ? planned.rest : planned.items[names[0].as<std::string>()];
    const auto report = [&](Code code, std::string message) {
      problems_.push_back({.code = code,
                           .path = {names.at(0).as<std::string>()},
                           .message = std::move(message),
                           .entry = described.at("name").as<std::string>()});
    };
    if (item.boxes.empty()) {
      item.item.shape = shape;
      item.group = group;
    }
    const int other = item.boxes.empty() ? rank : item.boxes.begin()->second->holders.front();
    const std::vector<ParamGroup>& all = planned.entry.outline.groups;
    if (item.item.shape != shape) {
      report(Code::wrong_shape, c10::str("is ", layout_text(item.item.shape), " on rank ", other,
                                         ", but ", layout_text(shape), " on rank ", rank));
      continue;
    }
    if (item.group != group && (item.group == kNoGroup || group == kNoGroup ||
                                all[item.group].options != all[group].options)) {
      report(Code::wrong_groups,
             c10::str("has other options on rank ", rank, " than on rank ", other));
    }
    for (std::size_t i = 1; i < names.size(); ++i) {
      if (std::ranges::count(item.item.aliases, names[i].as<std::string>()) == 0)
        item.item.aliases.push_back(names[i].as<std::string>());
    }
    Replicas*& known = item.boxes[place.vec()];
    if (known == nullptr) known = &replicas_.emplace_back();
    Replicas& replicas = *known;
    replicas.box = {c10::DimVector(place.slice(0, dims)), c10::DimVector(place.slice(dims))};
    replicas.bytes = head[0];
    if (!replicas.holders.empty() && replicas.holders.back() == rank && replicas.box.numel() > 0)
      report(Code::ambiguous,
             c10::str("rank ", rank, " declares ", box_text(replicas.box), " twice"));
    replicas.holders.push_back(rank);
    units_.back().push_back(&replicas);
  }
}

void SavePlan::check_layout() {
  if (!problems_.empty()) throw Error("", std::move(problems_));
  visit_items([&](Problem where, const PlannedEntry&, const PlannedItem& item) {
    if (!item.item.shape) return;
    std::vector<Box> boxes;
    for (const auto& entry : item.boxes) boxes.push_back(entry.second->box);
    if (const auto fault = tiling_fault(*item.item.shape, boxes)) {
      where.code = Code::wrong_shape;
      where.message = "its shards have " + *fault;
      problems_.push_back(std::move(where));
    }
  });
}

std::vector<std::int64_t> SavePlan::replicated(int rank) const {
  std::vector<std::int64_t> flags;
  for (const Replicas* unit : units_.at(rank))
    flags.push_back(unit->holders.size() > 1 && unit->box.numel() > 0 ? 1 : 0);
  return flags;
}

void SavePlan::add_fingerprints(int rank, const std::vector<std::int64_t>& fingerprints) {
  for (std::size_t i = 0; i < fingerprints.size(); ++i) {
    Replicas& unit = *units_.at(rank).at(i);
    if (unit.holders.front() == rank) unit.fingerprint = fingerprints[i];
    if (unit.fingerprint != fingerprints[i] && unit.dissenter < 0) unit.dissenter = rank;
  }
}

// What only one rank can write comes first; then the largest goes to the least busy holder.
void SavePlan::spread_writes() {
  std::vector<std::int64_t> loads(units_.size());
  std::vector<Replicas*> shared;
  visit_items([&](Problem where, const PlannedEntry& planned, PlannedItem& item) {
    for (const auto& box : item.boxes) {
      Replicas& unit = *box.second;
      const bool is_param = planned.entry.split == Split::by_param && &item != &planned.rest;
      if (unit.dissenter >= 0 && (is_param || item.item.shape)) {
        where.code = Code::ambiguous;
        where.message =
            c10::str("differs between ranks ", unit.holders.front(), " and ", unit.dissenter,
                     item.item.shape ? ", which both hold " + box_text(unit.box)
                                     : "; declare it with Ranks::declare() if it is a shard, or "
                                       "name each rank's own apart");
        problems_.push_back(where);
      } else if (unit.dissenter < 0 && unit.holders.size() > 1) {
        shared.push_back(&unit);
      } else {
        if (unit.dissenter < 0) unit.writer = unit.holders.front();
        for (const int holder : unit.holders) loads[holder] += unit.bytes;
      }
    }
  });
  std::ranges::stable_sort(shared, std::greater(), &Replicas::bytes);
  for (Replicas* const unit : shared) {
    unit->writer =
        *std::ranges::min_element(unit->holders, {}, [&](int rank) { return loads[rank]; });
    loads[unit->writer] += unit->bytes;
  }
}

Item SavePlan::finish_item(const PlannedItem& planned) {
  std::vector<SavedPart> parts;
  for (const auto& box : planned.boxes) {
    const Replicas& unit = *box.second;
    for (const int rank : unit.writer < 0 ? unit.holders : std::vector{unit.writer})
      parts.push_back({rank, unit.box});
  }
  Item item = planned.item;
  item.parts = std::make_shared<const std::vector<SavedPart>>(std::move(parts));
  return item;
}

IndexEntry SavePlan::finish_entry(PlannedEntry& planned) const {
  IndexEntry entry = std::move(planned.entry);
  std::vector<ParamGroup> groups = std::exchange(entry.outline.groups, {});
  for (const auto& [name, item] : planned.items) {
    entry.items.insert(name, finish_item(item));
    if (item.group != kNoGroup) groups[item.group].params.push_back(name);
    // Where ranks hold different parameters, their groups say nothing about the whole model's.
    std::size_t holders = 0;
    for (const auto& box : item.boxes) holders += box.second->holders.size();
    if (holders < units_.size()) entry.outline.has_membership = false;
  }
  if (!planned.rest.boxes.empty()) entry.rest = finish_item(planned.rest);
  std::vector<std::size_t> order(groups.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t i) { return planned.group_numbers[i]; });
  for (const std::size_t i : order) {
    // A group that is empty on its ranks counts only if no other rank has one of its number.
    if (!groups[i].params.empty() ||
        std::ranges::count(planned.group_numbers, planned.group_numbers[i]) == 1)
      entry.outline.groups.push_back(std::move(groups[i]));
  }
  return entry;
}

Index SavePlan::assign_writers() {
  spread_writes();
  Index index;
  for (auto& [name, planned] : entries_) index.entries.insert(name, finish_entry(planned));
  return index;
}

std::vector<std::int64_t> SavePlan::written(int rank) const {
  std::vector<std::int64_t> flags;
  for (const Replicas* unit : units_.at(rank))
    flags.push_back(unit->writer < 0 || unit->writer == rank ? 1 : 0);
  return flags;
}

}  // namespace optstate::detail
