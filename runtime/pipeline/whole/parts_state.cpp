// Merging the parts' state for a save, and dividing it for a load.
#include <algorithm>
#include <unordered_map>

#include "formats/layouts/python_layout.hpp"
#include "pipeline/load/staging.hpp"
#include "pipeline/whole/parts.hpp"
#include "sharding/leaves.hpp"
#include "sharding/local_view.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

// Optimizer-wide state that differs between the parts, by each one's first parameter.
constexpr const char* kByPartKey = "optstate_by_part";
constexpr const char* kOwnStateInParts =
    "was saved as parts that each had optimizer-wide state, so it loads only into the same parts";

void add_module(Map& whole, const Map& part) {
  for (const auto& [name, value] : part) {
    if (whole.insert(name, value) || whole.at(name) == value) continue;
    raise({.code = Code::ambiguous,
           .path = {name},
           .message = "is in two of its parts, with different values; give each layer its name in "
                      "the whole model"});
  }
  if (!part.subclass) return;
  Object beside = *(whole.subclass ? whole : part).subclass;
  add_missing(beside.state, part.subclass->state);
  whole.subclass = std::make_shared<const Object>(std::move(beside));
}

std::size_t copy_row(const StateTable& from, std::size_t row, StateTable& to) {
  const std::size_t added = to.add_row(from.name(row), from.param(row));
  if (const std::optional<TensorInfo> info = from.layout(row).info())
    to.set_layout(added, *info, from.layout(row).strides);
  return added;
}

StateTable without_rows(const StateTable& like) {
  StateTable table = table_of(
      {.kind = like.kind, .version = like.version, .global = like.global, .has_membership = false});
  table.schema = like.schema;
  return table;
}

// Groups are one if they have the same number and the same options, as those of ranks are.
StateTable joined_tables(const std::vector<Entry>& parts) {
  StateTable whole = without_rows(std::get<StateTable>(parts.front()));
  std::vector<std::size_t> numbers;  // Of the whole's groups.
  Map by_part;
  bool differ = false;
  for (const Entry& entry : parts) {
    const auto& part = std::get<StateTable>(entry);
    const std::size_t first_row = whole.size();
    for (std::size_t row = 0; row < part.size(); ++row) copy_row(part, row, whole);
    for (std::size_t number = 0; number < part.groups.size(); ++number) {
      const StateTable::Group& group = part.groups[number];
      std::size_t same = 0;
      while (same < numbers.size() &&
             (numbers[same] != number || whole.groups[same].options != group.options))
        ++same;
      if (same == numbers.size()) {
        numbers.push_back(number);
        whole.groups.push_back({.options = group.options});
      }
      for (const std::size_t row : group.rows) whole.groups[same].rows.push_back(first_row + row);
    }
    whole.has_device_params |= part.has_device_params;
    std::ranges::copy(part.ruled_tensors, std::back_inserter(whole.ruled_tensors));
    if (part.size() > 0) by_part.insert(part.name(0), part.global);
    differ = differ || part.global != whole.global;
  }
  if (differ) envelope_of(whole)[kByPartKey] = std::move(by_part);
  return whole;
}

// Names that no part has go to the first, which reports them.
std::vector<Entry> divided(const Map& saved, const Member& whole) {
  std::vector<Entry> shares(whole.parts.size(), with_children(saved, {}));
  const auto share = [&](std::size_t i) -> Map& { return std::get<Value>(shares[i]).as<Map>(); };
  Dict<std::vector<std::size_t>> holders;
  std::vector<NamedTensors> live;
  std::unordered_map<const void*, const Value*> by_tensor;
  for (const Member& part : whole.parts) {
    for (const auto& [name, tensor] : live.emplace_back(part.about.tensors()).items) {
      holders[name].push_back(live.size() - 1);
      if (saved.contains(name)) by_tensor.emplace(tensor.unsafeGetTensorImpl(), saved.find(name));
    }
  }
  for (const auto& [name, value] : saved) {
    const auto* const own = holders.find(key_text(name));
    for (const std::size_t i : own != nullptr ? *own : std::vector<std::size_t>{0})
      share(i).insert(name, value);
  }
  // A file may have a tensor that is tied across parts under only one of its names.
  for (std::size_t i = 0; i < live.size(); ++i) {
    for (const auto& [name, tensor] : live[i].items) {
      const auto tied = by_tensor.find(tensor.unsafeGetTensorImpl());
      if (tensor.defined() && tied != by_tensor.end()) share(i).insert(name, *tied->second);
    }
  }
  return shares;
}

std::vector<Entry> divided(StateTable& saved, const Member& whole) {
  const Value by_part = take_from_envelope(saved, kByPartKey);
  std::vector<StateTable> shares(whole.parts.size(), without_rows(saved));
  Dict<std::size_t> holders;
  for (std::size_t i = 0; i < shares.size(); ++i) {
    const NamedTensors params = whole.parts[i].about.tensors();
    for (const auto& [name, param] : params.items) holders.insert(name, i);
    if (by_part.is<None>() || params.items.empty()) continue;
    const Value* const own = by_part.as<Map>().find(params.items.front().first);
    if (own == nullptr) fail(Code::unsupported, kOwnStateInParts);
    shares[i].global = own->as<Map>();
  }
  std::vector<std::pair<std::size_t, std::size_t>> places;  // By row: its share, and its row there.
  for (std::size_t row = 0; row < saved.size(); ++row) {
    const std::size_t* holder = holders.find(saved.name(row));
    for (const std::string& alias : saved.aliases(row))
      holder = holder ? holder : holders.find(alias);
    const std::size_t i = holder != nullptr ? *holder : 0;
    places.emplace_back(i, copy_row(saved, row, shares[i]));
  }
  for (const StateTable::Group& group : saved.groups) {
    for (StateTable& share : shares) share.groups.push_back({.options = group.options});
    for (const std::size_t row : group.rows)
      shares[places[row].first].groups.back().rows.push_back(places[row].second);
    for (StateTable& share : shares) {
      if (share.groups.back().rows.empty() && !group.rows.empty()) share.groups.pop_back();
    }
  }
  return {std::make_move_iterator(shares.begin()), std::make_move_iterator(shares.end())};
}

std::vector<Entry> renamed_and_divided(Pairing& pair, const Run& run,
                                       std::vector<LoadReport::Renamed>& renamed) {
  const Member& whole = *pair.member;
  const Renamer renamer = renamer_for(whole, run, pair.options);
  Problems collisions;
  auto* const table = std::get_if<StateTable>(&pair.saved);
  if (table != nullptr && !table->has_names) {
    std::vector<std::string> names;
    for (const LiveTensor& param : live_tensors(whole.about.tensors(), nullptr))
      names.push_back(param.names.front());
    name_by_options(*table, names, pair.options);
  }
  Map* const tensors = table != nullptr ? nullptr : &std::get<Value>(pair.saved).as<Map>();
  const auto beside = tensors != nullptr ? with_renames(tensors->subclass, renamer) : nullptr;
  for (const auto& [from, to] : table != nullptr ? apply_renames(*table, renamer, collisions)
                                                 : apply_renames(*tensors, renamer, collisions))
    renamed.push_back({pair.label + "/" + from, pair.label + "/" + to});
  if (!collisions.empty()) throw Error("", std::move(collisions));
  pair.options.renames.clear();
  if (table != nullptr) return divided(*table, whole);
  tensors->subclass = beside;
  return divided(*tensors, whole);
}

}  // namespace

Entry joined_capture(const Member& member, const std::function<Entry(const Member&)>& capture) {
  if (member.parts.empty()) return capture(member);
  std::vector<Entry> parts;
  std::ranges::transform(member.parts, std::back_inserter(parts), capture);
  if (member.about.role == Role::optimizer) return joined_tables(parts);
  Map whole;
  for (const Entry& part : parts) add_module(whole, std::get<Value>(part).as<Map>());
  return whole;
}

void deal_to_parts(Pairings& all, const Run& run, std::vector<LoadReport::Renamed>& renamed) {
  for (Pairing& pair : std::exchange(all.pairs, {})) {
    collect_problems(pair.label, all.problems, [&] {
      const std::vector<Member>& parts = pair.member->parts;
      if (parts.empty()) {
        auto* const table = std::get_if<StateTable>(&pair.saved);
        if (table != nullptr && !take_from_envelope(*table, kByPartKey).is<None>())
          fail(Code::unsupported, kOwnStateInParts);
        return all.pairs.push_back(std::move(pair));
      }
      std::vector<Entry> shares = renamed_and_divided(pair, run, renamed);
      for (std::size_t i = 0; i < parts.size(); ++i)
        all.pairs.push_back({pair.label, &parts[i], pair.saved_name, std::move(shares[i]),
                             pair.options, true, std::exchange(pair.details, {})});
    });
  }
}

}  // namespace optstate::detail
