#include "formats/layouts/wrapper_layout.hpp"

#include "formats/layouts/python_layout.hpp"
#include "formats/layouts/select.hpp"
#include "formats/torch/pickle_opcodes.hpp"
#include "schema/embedded.hpp"
#include "schema/identity.hpp"
#include "schema/wrapping.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

// For what the class's own layout has no place for.
constexpr const char* kWrapperGlobalKey = "optstate_global";
constexpr const char* kInnerKindKey = "optstate_inner_kind";

template <class Test>
const Map* first_dict(const Value& value, const Test& test) {
  const Map* const dict = value.get_if<Map>();
  if (dict == nullptr || test(value)) return dict;
  for (const auto& entry : *dict) {
    if (const Map* found = first_dict(entry.second, test)) return found;
  }
  return nullptr;
}

// Nothing if the two could not be told apart again.
std::optional<Value> in_shared_dicts(Map own, const StateTable& inner, const SchemaRules& rules) {
  if (has_inner(inner) || !declared_among(inner.global, rules.global).empty()) return std::nullopt;
  Map both = to_python(inner).as<Map>();
  Map& states = both.at("state").as<Map>();
  for (const auto& [id, fields] : states) {
    if (!id.is_name() && !declared_among(fields.as<Map>(), rules.state).empty())
      return std::nullopt;
  }
  for (auto& [id, fields] : own.at("state").as<Map>()) {
    if (states.insert(id, fields)) continue;
    if (id.is_name()) return std::nullopt;
    for (auto& [key, value] : fields.as<Map>()) states.at(id).as<Map>()[key] = std::move(value);
  }
  own.erase("state");
  own.erase("param_groups");
  if (own.contains(kSettingsKey) && both.contains(kSettingsKey)) {
    for (const auto& [key, value] : both.at(kSettingsKey).as<Map>())
      own.at(kSettingsKey).as<Map>()[key] = value;
  }
  for (auto& [key, value] : own) both[key] = std::move(value);
  both[kInnerKindKey] = Tuple{inner.kind, inner.version};
  return both;
}

void move_state_to_its_key(Map& envelope, const WrapperSpec& layout) {
  Map rest = std::move(envelope.at("state").as<Map>());
  Map by_number;
  Object by_pairs{.module = kMarkerModule, .name = "dict", .form = Object::Form::call};
  const List& groups = envelope.at("param_groups").as<List>();
  for (std::size_t group = 0; group < groups.size(); ++group) {
    const List& ids = groups[group].as<Map>().at("params").as<List>();
    for (std::size_t i = 0; i < ids.size(); ++i) {
      const Value* const state = rest.find(ids[i].as<std::int64_t>());
      if (state == nullptr) continue;
      by_number.insert(ids[i].as<std::int64_t>(), *state);
      by_pairs.entries.insert(by_pairs.entries.end(), {Tuple{group, i}, *state});
    }
  }
  Map global;
  for (auto& [key, value] : rest) {
    if (!by_number.contains(key)) global.insert(key, std::move(value));
  }
  envelope.erase("state");
  envelope.erase("param_groups");
  envelope[layout.state_key] =
      layout.by_pairs ? Value(std::move(by_pairs)) : Value(std::move(by_number));
  if (!global.empty()) envelope[kWrapperGlobalKey] = std::move(global);
}

Map state_by_id(const Value& own, const List& groups, std::string_view key) {
  if (own.is<Map>()) return own.as<Map>();
  const auto item = [&](const std::vector<Value>* items, const Value& index) -> const Value& {
    const auto* const number = index.get_if<std::int64_t>();
    if (items == nullptr || number == nullptr || *number < 0 || *number >= std::ssize(*items))
      raise({.code = Code::bad_format,
             .path = {key},
             .message = "has a key that is no (group, position) of a parameter"});
    return (*items)[*number];
  };
  Map states;
  const List& entries = own.as<Object>().entries;
  for (std::size_t i = 0; i + 1 < entries.size(); i += 2) {
    const Value& group = item(&groups, item(items_of(entries[i]), 0));
    const Value& id = item(items_of(group.as<Map>().at("params")), item(items_of(entries[i]), 1));
    states.insert(key_of_id(id), entries[i + 1]);
  }
  return states;
}

}  // namespace

Value as_class_saves(const StateTable& state) {
  const std::optional<Schema> schema =
      has_inner(state) && !state.groups.empty() ? schema_for(state) : std::nullopt;
  const std::optional<WrapperSpec> layout = schema ? rules_of(*schema).spec.wrapper : std::nullopt;
  if (!layout) return to_python(state);
  StateTable own = state;
  const StateTable inner = take_inner(own);
  Map envelope = to_python(own).as<Map>();
  if (layout->inner_key.empty()) {
    std::optional<Value> shared = in_shared_dicts(std::move(envelope), inner, rules_of(*schema));
    return shared ? *std::move(shared) : to_python(state);
  }
  if (!layout->state_key.empty()) move_state_to_its_key(envelope, *layout);
  envelope[layout->inner_key] = as_class_saves(inner);
  return envelope;
}

std::optional<StateTable> find_wrapper(const Document& document, const Schema& schema) {
  const std::optional<WrapperSpec>& layout = rules_of(schema).spec.wrapper;
  const auto is_joined = [](const Document::value_type& entry) {
    return std::holds_alternative<StateTable>(entry.second) &&
           has_inner(std::get<StateTable>(entry.second));
  };
  if (!layout || layout->state_key.empty() || std::ranges::any_of(document, is_joined))
    return std::nullopt;
  const Value root = root_of(document);
  const Map* const found = first_dict(root, [&](const Value& dict) {
    return dict.as<Map>().contains(layout->state_key) && dict.as<Map>().contains(layout->inner_key);
  });
  const Map* const innermost =
      found ? first_dict(found->at(layout->inner_key), is_python_optimizer) : nullptr;
  if (innermost == nullptr) return std::nullopt;
  Map envelope = *found;
  const Value& groups = innermost->at("param_groups");
  Map states = state_by_id(found->at(layout->state_key), groups.as<List>(), layout->state_key);
  if (const Value* global = found->find(kWrapperGlobalKey)) {
    for (const auto& [key, value] : global->as<Map>()) states.insert(key, value);
  }
  envelope.erase(layout->state_key);
  envelope.erase(kWrapperGlobalKey);
  envelope["state"] = std::move(states);
  envelope["param_groups"] = groups;
  return from_python(std::move(envelope));
}

StateTable split_off_inner(StateTable& saved, const Schema& wrapper, const Schema* inner) {
  if (has_inner(saved)) return take_inner(saved);
  const std::string key(rules_of(wrapper).spec.wrapper.value_or(WrapperSpec()).inner_key);
  if (!key.empty()) {
    Value dict = take_from_envelope(saved, key.c_str());
    if (dict.is<None>())
      fail(Code::wrong_optimizer, "it has no optimizer under '", key, "', as ", wrapper.kind(),
           " has");
    return take_optimizer({{kRootEntry, std::move(dict)}}, inner);
  }
  const Value kind = take_from_envelope(saved, kInnerKindKey);
  StateTable rest = take_undeclared(saved, rules_of(wrapper));
  if (const auto* both = kind.get_if<Tuple>(); both != nullptr && both->size() == 2) {
    rest.kind = both->front().as<std::string>();
    rest.version = both->back().as<std::int64_t>();
  }
  return rest;
}

void join_wrapper(Entry& entry, const std::function<const Schema*(const std::string&)>& schema_of) {
  auto* const table = std::get_if<StateTable>(&entry);
  const Map* const dict = table != nullptr ? nullptr : std::get<Value>(entry).get_if<Map>();
  std::string kind = table != nullptr ? table->kind : "";
  if (dict != nullptr && dict->contains(kSchemaKey))
    kind = dict->at(kSchemaKey).as<Map>().at("kind").as<std::string>();
  const Schema* const schema = schema_of(kind);
  if (schema == nullptr || !rules_of(*schema).spec.wrapper) return;
  std::optional<StateTable> own = find_wrapper({{kRootEntry, entry}}, *schema);
  if (!own && table != nullptr && !has_inner(*table)) own = *table;
  if (!own) return;
  Entry inside = split_off_inner(*own, *schema, nullptr);
  join_wrapper(inside,
               [&](const std::string& its) { return its.empty() ? nullptr : schema_of(its); });
  auto& inner = std::get<StateTable>(inside);
  if (inner.kind.empty()) inner.kind = infer_kind(inner);
  add_inner(*own, inner);
  own->kind = schema->kind();
  entry = *std::move(own);
}

}  // namespace optstate::detail
