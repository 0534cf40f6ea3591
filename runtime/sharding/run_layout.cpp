#include "sharding/run_layout.hpp"

#include "sharding/encoding.hpp"
#include "state/tensor_info.hpp"

namespace optstate::detail {
namespace {

using HeldItem = RunLayout::HeldItem;
enum RowExtra : std::uint8_t { kRank, kUnit, kBytes, kRowExtras };

std::string layout_text(std::optional<at::IntArrayRef> shape) {
  return shape ? "a shard of " + shape_text(*shape) : "not declared a shard";
}

class LayoutJoiner {
 public:
  LayoutJoiner(RunLayout& layout, std::size_t rank_count)
      : layout_(layout), rank_count_(rank_count) {}

  void add_rank(int rank, const std::string& encoded, const MergedGroups::Positions& groups) {
    std::int64_t unit = 0;
    for (const EntryLayout& own : decode_message<std::vector<EntryLayout>>(encoded)) {
      const auto split = static_cast<Split>(own.split);
      layout_.entries.insert(own.name, {split, own.kind, own.version});
      RunLayout::HeldEntry& entry = layout_.entries.at(own.name);
      if (entry.split != split || entry.kind != own.kind || entry.version != own.version) {
        raise({.code = Code::wrong_type,
               .message = c10::str("rank ", rank,
                                   " saves another kind of thing under this name "
                                   "than the ranks before it; give each kind an entry of its own"),
               .entry = own.name});
      }
      if (!own.per.empty()) add_place(rank, own, entry);
      at::IntArrayRef rest(own.units);
      for (const std::ptrdiff_t position : positions_of(own, entry))
        rest = add_unit(rank, unit++, rest, {own.name, entry, position}, groups.at(own.name));
    }
  }

  void finish() {
    if (!problems_.empty()) throw Error("", std::move(problems_));
    for (auto& [name, entry] : layout_.entries) {
      for (std::ptrdiff_t position = -1; position < std::ssize(entry.items); ++position)
        finish_item({name, entry, position});
    }
    if (!problems_.empty()) throw Error("", std::move(problems_));
  }

 private:
  struct ItemAt {
    const std::string& entry_name;
    RunLayout::HeldEntry& entry;
    std::ptrdiff_t position;  // -1 for the entry's rest.

    HeldItem& item() const {
      return position < 0 ? entry.rest : entry.items.begin()[position].second;
    }
    Problem problem(Code code, std::string message) const {
      const std::string name = position < 0 ? "" : entry.items.begin()[position].first;
      const Path path = name.empty() ? Path() : Path{name};
      return {.code = code, .path = path, .message = std::move(message), .entry = entry_name};
    }
  };

  void add_place(int rank, const EntryLayout& own, RunLayout::HeldEntry& entry) const {
    if (!entry.per) entry.per = {own.per.at(1), Numbers(rank_count_, -1)};
    entry.per->places[rank] = own.per[0];
    if (entry.per->size == own.per.at(1)) return;
    raise({.code = Code::usage,
           .message = c10::str("per has the size ", own.per[1], " on rank ", rank, ", and ",
                               entry.per->size, " on the ranks before it"),
           .entry = own.name});
  }

  const std::vector<std::ptrdiff_t>& positions_of(const EntryLayout& own,
                                                  RunLayout::HeldEntry& entry) {
    auto& [last_names, positions] = last_names_[own.name];
    if (last_names == own.names) return positions;
    last_names = own.names;
    positions.clear();
    Dict<std::ptrdiff_t>& known = item_positions_[own.name];
    for (const auto& names : decode_message<std::vector<std::vector<std::string>>>(own.names)) {
      if (!names.empty()) known.insert(names[0], std::ssize(known));
      positions.push_back(names.empty() ? -1 : known.at(names[0]));
      if (names.empty()) continue;
      std::vector<std::string>& aliases = entry.items[names[0]].aliases;
      for (const std::string& alias : std::span(names).subspan(1)) {
        if (std::ranges::count(aliases, alias) == 0) aliases.push_back(alias);
      }
    }
    return positions;
  }

  // Returns the numbers after this unit's.
  at::IntArrayRef add_unit(int rank, std::int64_t unit, at::IntArrayRef numbers,
                           const ItemAt& where, const std::vector<std::size_t>& groups) {
    const auto dims = static_cast<std::size_t>(std::max<std::int64_t>(numbers.at(2), 0));
    const auto shape = numbers[2] < 0 ? std::nullopt : std::optional(numbers.slice(3, dims));
    const std::size_t group = numbers[1] < 0 ? kNoGroup : groups.at(numbers[1]);
    HeldItem& item = where.item();
    if (!item.rows) {
      if (shape) item.shape.emplace(*shape);
      item.group = group;
      item.first_rank = rank;
      item.rows.emplace(dims, kRowExtras).reserve(rank == 0 ? rank_count_ : 0);
    }
    if (const auto known = item.shape ? std::optional<at::IntArrayRef>(*item.shape) : std::nullopt;
        known != shape) {
      problems_.push_back(where.problem(
          Code::wrong_shape, c10::str("is ", layout_text(known), " on rank ", item.first_rank,
                                      ", but ", layout_text(shape), " on rank ", rank)));
    } else {
      item.rows->add(numbers.slice(3 + dims, 2 * dims), {rank, unit, numbers[0]});
    }
    if (item.group != group) {
      Dict<Problem>& problems = where.entry.overlapping_groups[{item.group, group}];
      if (const std::string key = std::to_string(where.position); !problems.contains(key)) {
        problems.insert(
            key, where.problem(Code::wrong_groups, c10::str("has other options on rank ", rank,
                                                            " than on rank ", item.first_rank)));
      }
    }
    return numbers.slice(3 + (3 * dims));
  }

  void finish_item(const ItemAt& where) {
    HeldItem& item = where.item();
    if (!item.rows) return;
    const BoxRows rows = *std::exchange(item.rows, std::nullopt);
    item.holder_count = rows.size();
    if (const auto fault = item.shape ? rows.tiling_fault_in(*item.shape) : std::nullopt)
      problems_.push_back(where.problem(Code::wrong_shape, "its shards have " + *fault));
    PartList parts;
    bool has_replicas = false;
    rows.for_each_box([&](std::span<const std::size_t> same) {
      parts.add(rows.extra(same[0], kRank), rows.place(same[0]));
      has_replicas = has_replicas || same.size() > 1;
      if (same.size() == 1)
        layout_.own_bytes[rows.extra(same[0], kRank)] += rows.extra(same[0], kBytes);
    });
    if (has_replicas) {
      rows.for_each_box(
          [&](std::span<const std::size_t> same) { add_replicas(where, rows, same); });
    } else {
      item.parts = std::move(parts.bytes);
    }
  }

  void add_replicas(const ItemAt& where, const BoxRows& rows, std::span<const std::size_t> same) {
    RunLayout::Replicas replicas{rows.box(same[0]), rows.extra(same[0], kBytes), {}};
    for (const std::size_t row : same) {
      const auto rank = static_cast<int>(rows.extra(row, kRank));
      if (!replicas.holders.empty() && replicas.holders.back().rank == rank &&
          replicas.box.numel() > 0) {
        problems_.push_back(
            where.problem(Code::ambiguous,
                          c10::str("rank ", rank, " declares ", box_text(replicas.box), " twice")));
      }
      replicas.holders.push_back({rank, static_cast<int>(layout_.shared[rank].size())});
      if (same.size() > 1) layout_.shared[rank].push_back(rows.extra(row, kUnit));
    }
    where.item().replicas.push_back(std::move(replicas));
  }

  RunLayout& layout_;
  std::size_t rank_count_;
  // By entry. Most ranks have the same names as the rank before.
  Dict<std::pair<std::string, std::vector<std::ptrdiff_t>>> last_names_;
  Dict<Dict<std::ptrdiff_t>> item_positions_;
  Problems problems_;
};

}  // namespace

RunLayout::RunLayout(const std::vector<std::string>& layouts, const MergedGroups& groups)
    : shared(layouts.size()), own_bytes(layouts.size()) {
  LayoutJoiner joiner(*this, layouts.size());
  for (int rank = 0; rank < std::ssize(layouts); ++rank)
    joiner.add_rank(rank, layouts[rank], groups.of_rank(rank));
  joiner.finish();
}

}  // namespace optstate::detail
