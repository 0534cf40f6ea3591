#include "pipeline/attributes.hpp"

#include <algorithm>
#include <array>

#include "formats/layouts/python_layout.hpp"
#include "pipeline/load/staging.hpp"
#include "schema/rules.hpp"
#include "sharding/fingerprint.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

constexpr std::string_view kClassSuffix = ".__class__";

// The field of an attribute, or of its record. A class's name, and a record of 0.2.0, is just text.
Value field_of(const Value& attribute, const char* name) {
  const Map* const fields = attribute.get_if<Map>();
  if (fields == nullptr) return name == std::string_view("text") ? attribute : Value();
  return fields->contains(name) ? fields->at(name) : Value();
}

std::string digest_text(const Value& attribute) {
  const Value text = field_of(attribute, "text");
  return text.is<std::string>() ? text.as<std::string>() : to_string(text);
}

Value hash_of(const Value& attribute) {
  return fingerprints({field_of(attribute, "text")}, 1).front();
}

// Such an attribute would tie the checkpoint to the number of ranks.
bool may_differ_by_rank(const std::string& name, const Value& attribute) {
  constexpr std::array kWords = {"rank", "world"};
  const auto is_in_name = [&](const char* word) { return name.find(word) != std::string::npos; };
  const Value kind = field_of(attribute, "kind");
  return kind != Value("progress") && (field_of(attribute, "is_scalar") == Value(false) ||
                                       std::ranges::any_of(kWords, is_in_name));
}

Value record_of(const Value& attribute) {
  const Value kind = field_of(attribute, "kind");
  if (kind.is<None>()) return attribute;
  if (kind == Value("progress"))
    return Map{{"kind", kind}, {"value", field_of(attribute, "value")}};
  return Map{{"kind", kind}, {"hash", hash_of(attribute)}};
}

// An attribute is copied into its live tensor, so the tensors that shared its memory must follow.
void settle_shared_memory(const Value& record, Load& load) {
  Dict<Value> shared;
  visit_tensors(record, {}, [&](const Trail& trail, const Value& tensor) {
    if (load.views.has(tensor)) shared.insert(to_string(trail.path()), tensor);
  });
  if (shared.empty()) return;
  const Member& member = *load.current().member;
  visit_tensors(Value(member.participant->attributes()), {},
                [&](const Trail& trail, const Value& live) {
                  const Value* const saved = shared.find(to_string(trail.path()));
                  if (saved != nullptr && load.views.has(*saved))
                    load.views.keep_live(*saved, live.as<at::Tensor>());
                });
}

}  // namespace

Map record_of_attributes(Participant& participant, bool is_collective) {
  Map record;
  for (const auto& [name, attribute] : participant.attributes()) {
    if (field_of(attribute, "kind") != Value("holder") &&
        (!is_collective || !may_differ_by_rank(key_text(name), attribute)))
      record.insert(name, record_of(attribute));
  }
  return record;
}

void record_attributes(Entry& entry, const Member& member, bool is_collective) {
  auto* const table = std::get_if<StateTable>(&entry);
  if (table == nullptr && !std::get<Value>(entry).is<Map>()) return;
  Map record = record_of_attributes(
      *member.participant, is_collective && (table != nullptr || !member.about.shards.empty()));
  if (!record.empty()) put_record(entry, kAttributesKey, std::move(record));
}

Map take_attributes(Entry& saved, Load& load) {
  Value record = take_record(saved, kAttributesKey);
  if (load.wants_data() && holds_tensor(record)) {
    settle_shared_memory(record, load);
    load.read_now(LoadMode::direct,
                  [&](const TensorReplacer& read) { replace_tensors(record, read); });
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

void compare_attributes(const Map& saved, const Member& member, Load& load) {
  if (saved.empty()) return;
  const Map live = member.participant->attributes();
  // Another class of the same schema, as in C++, has its settings from that schema.
  const Schema* const schema = member.about.schema;
  const bool is_other_class =
      live.empty() && schema != nullptr && !rules_of(*schema).hooks.is_stand_in;
  for (const auto& [key, record] : saved) {
    const std::string name = key_text(key);
    const Value kind = field_of(record, "kind");
    if (is_other_class && kind == Value("progress"))
      load.warn("the saved class kept " + name +
                " outside its schema, and this one has no place for it");
    if (is_other_class) continue;
    const Value now = live.contains(key) ? live.at(key) : Value("absent");
    const bool is_same = kind.is<None>() ? digest_text(record) == digest_text(now)
                                         : field_of(record, "hash") == hash_of(now);
    if (is_same || kind == Value("progress") || name.ends_with(kClassSuffix)) continue;
    if (kind.is<None>()) {
      load.warn("the attribute " + name +
                " differs from the saved run's, and the file lacks its value");
    } else if (kind == Value("setting")) {
      load.warn("the setting " + name + " differs from the saved run's; the live value stays");
    } else {
      load.refuse_change({.code = Code::bad_value,
                          .path = {name},
                          .message = "is an attribute outside state_dict() that differs from the "
                                     "saved run's, and may be progress that cannot be restored"});
    }
  }
}

}  // namespace optstate::detail
