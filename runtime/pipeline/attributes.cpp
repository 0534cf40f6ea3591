#include "pipeline/attributes.hpp"

#include <algorithm>

#include "formats/layouts/python_layout.hpp"
#include "pipeline/load/staging.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

constexpr std::string_view kClassSuffix = ".__class__";

std::string digest_text(const Value& digest) {
  return digest.is<std::string>() ? digest.as<std::string>() : to_string(digest);
}

// A short value stays readable, and any other is a checksum or has one in it.
bool is_readable(const std::string& digest) {
  const bool is_hash =
      digest.size() == 16 && digest.find_first_not_of("0123456789abcdef") == std::string::npos;
  return !is_hash && digest.find("tensor ") == std::string::npos;
}

// Such an attribute would tie the checkpoint to the number of ranks.
bool may_differ_by_rank(const std::string& name, const std::string& digest) {
  return name.find("rank") != std::string::npos || name.find("world") != std::string::npos ||
         !is_readable(digest) || digest.starts_with('[') || digest.starts_with('{');
}

}  // namespace

void record_attributes(Entry& entry, const Member& member, bool is_collective) {
  auto* const table = std::get_if<StateTable>(&entry);
  if (table == nullptr && !std::get<Value>(entry).is<Map>()) return;
  Map record;
  for (auto& [name, digest] : member.participant->attributes()) {
    if (table == nullptr || !is_collective ||
        !may_differ_by_rank(key_text(name), digest_text(digest)))
      record.insert(name, std::move(digest));
  }
  if (record.empty()) return;
  Map& holder = table != nullptr ? envelope_of(*table) : std::get<Value>(entry).as<Map>();
  holder[kAttributesKey] = std::move(record);
}

Map take_attributes(Entry& saved) {
  Value record;
  if (auto* const table = std::get_if<StateTable>(&saved)) {
    record = take_from_envelope(*table, kAttributesKey);
  } else if (Map* const map = std::get<Value>(saved).get_if<Map>();
             map != nullptr && map->contains(kAttributesKey)) {
    record = std::move(map->at(kAttributesKey));
    map->erase(kAttributesKey);
  }
  return record.is<None>() ? Map() : std::move(record.as<Map>());
}

void require_same_classes(const Map& saved, const Member& member, Load& load) {
  const auto is_class = [](const auto& item) {
    return key_text(item.first).ends_with(kClassSuffix);
  };
  if (std::ranges::none_of(saved, is_class)) return;
  for (const auto& item : member.participant->attributes()) {
    const Value* const before = saved.find(item.first);
    if (!is_class(item) || before == nullptr || *before == item.second) continue;
    const std::string name = key_text(item.first);
    load.add(
        {.code = Code::wrong_optimizer,
         .message = c10::str(name.substr(0, name.size() - kClassSuffix.size()), " was saved as ",
                             digest_text(*before), ", and is ", digest_text(item.second))});
  }
}

void warn_of_attributes(const Map& saved, const Member& member, Load& load) {
  if (saved.empty()) return;
  const Map live = member.participant->attributes();
  for (const auto& [name, digest] : saved) {
    const std::string before = digest_text(digest);
    const std::string now = live.contains(name) ? digest_text(live.at(name)) : "absent";
    if (before == now || key_text(name).ends_with(kClassSuffix)) continue;
    load.warn(c10::str(
        "the attribute ", key_text(name), " is no part of its state, so it was not restored: ",
        is_readable(before) && is_readable(now) ? c10::str("it was ", before, " and is ", now)
                                                : "it differs from the saved one"));
  }
}

}  // namespace optstate::detail
