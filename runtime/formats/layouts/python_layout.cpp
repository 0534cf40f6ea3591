#include "formats/layouts/python_layout.hpp"

#include <algorithm>
#include <charconv>

#include "formats/layouts/wrapper_layout.hpp"
#include "schema/embedded.hpp"
#include "schema/identity.hpp"
#include "schema/validate.hpp"
#include "schema/wire.hpp"
#include "schema/wrapping.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

// Where `global` keeps the envelope's other keys, such as an old Lookahead's `slow_state`.
constexpr const char* kEnvelopeKey = "__envelope__";

// A nameless state keeps its ids, which may be old memory addresses.
std::int64_t id_of(const StateTable& state, std::size_t row) {
  auto id = static_cast<std::int64_t>(row);
  const std::string& name = state.name(row);
  if (!state.has_names) std::from_chars(name.data(), name.data() + name.size(), id);
  return id;
}

void read_group(Map saved, StateTable& state, Dict<std::size_t, Key>& rows_by_id) {
  const Path path = {"param_groups", state.groups.size()};
  const std::vector<Value>& ids = *items_of(saved.at("params"));
  const Value* const listed = saved.find("param_names");
  const std::vector<Value>* const names = listed == nullptr ? nullptr : items_of(*listed);
  if (listed != nullptr && (names == nullptr || names->size() != ids.size())) {
    raise({.code = Code::bad_format,
           .path = path,
           .message = "param_names does not line up with params"});
  }
  StateTable::Group& group = state.groups.emplace_back();
  for (std::size_t i = 0; i < ids.size(); ++i) {
    const Key id = key_of_id(ids[i]);
    const bool is_named = names != nullptr || id.is_name();
    if (state.size() > 0 && is_named != state.has_names) {
      raise({.code = Code::bad_format, .path = path, .message = "only some parameters have names"});
    }
    state.has_names = is_named;
    // TorchRec sorts names in `params` and leaves `param_names` as it was, so the former count.
    const std::string name =
        id.is_name() ? id.name() : (names ? (*names)[i].as<std::string>() : to_string(id));
    if (rows_by_id.insert(id, state.size())) {
      if (group.rows.emplace_back(state.add_row(name)) == kNoRow)
        raise(
            {.code = Code::ambiguous, .path = {name}, .message = "two parameters have this name"});
      continue;
    }
    const std::size_t row = group.rows.emplace_back(rows_by_id.at(id));
    if (name != state.name(row) && std::ranges::count(state.aliases(row), name) == 0)
      state.details[row].aliases.push_back(name);
  }
  saved.erase("params");
  saved.erase("param_names");
  saved.subclass.reset();
  group.options = std::move(saved);
}

// Unchanged if it has no schema here, or does not fit it.
StateTable in_python_forms(const StateTable& state, const std::optional<Schema>& schema) {
  if (!schema || state.version != schema->version()) return state;
  const SchemaRules& rules = rules_of(*schema);
  const WireStyle style{.python_forms = true};
  Findings findings;
  Validator validator(*schema, state.global, nullptr, {.types_only = true}, findings);
  StateTable forms = state;
  Record record = validator.cases.global();
  if (findings.problems.empty()) forms.global = to_wire(rules.global, record, style);
  // What the optimizer keeps in its groups stays there, and gets no default here.
  for (const FieldRules& field : rules.global.fields) {
    if (!state.global.contains(field.wire.key)) forms.global.erase(field.wire.key);
  }
  for (StateTable::Group& group : forms.groups) {
    record = validator.options(group.options, 0, {.types_only = true});
    if (findings.problems.empty()) group.options = to_wire(rules.group, record, style);
  }
  for (std::size_t row = 0; row < state.size(); ++row) {
    Record& fields = validator.state({state.name(row), 0, kNoRow}, state.cells(row));
    if (!findings.problems.empty()) break;
    if (fields.empty()) {
      forms.set_columns(row, 0);
    } else {
      to_row(rules.state, fields, forms, row, style);
    }
  }
  return findings.problems.empty() ? std::move(forms) : StateTable(state);
}

Map take_settings(Map& global, const SchemaRules& rules) {
  Map settings;
  for (const FieldRules& field : rules.global.fields) {
    if (!field.spec.setting || !global.contains(field.wire.key)) continue;
    settings[field.wire.key] = global.at(field.wire.key);
    global.erase(field.wire.key);
  }
  return settings;
}

}  // namespace

Key key_of_id(const Value& id) {
  return id.is<std::int64_t>() ? Key(id.as<std::int64_t>()) : Key(id.as<std::string>());
}

bool is_python_optimizer(const Value& value) {
  const Map* const envelope = value.get_if<Map>();
  const Value* const state = envelope == nullptr ? nullptr : envelope->find("state");
  const Value* const groups = envelope == nullptr ? nullptr : envelope->find("param_groups");
  if (state == nullptr || !state->is<Map>() || groups == nullptr || !groups->is<List>())
    return false;
  const auto is_id = [](const Value& id) { return id.is<std::int64_t>() || id.is<std::string>(); };
  return std::ranges::all_of(groups->as<List>(), [&](const Value& group) {
    const Value* const params = group.is<Map>() ? group.as<Map>().find("params") : nullptr;
    return params != nullptr && items_of(*params) != nullptr &&
           std::ranges::all_of(*items_of(*params), is_id);
  });
}

StateTable from_python(Map envelope) {
  StateTable state;
  Dict<std::size_t, Key> rows_by_id;
  state.reserve(envelope.at("state").as<Map>().size(), 3);
  for (Value& group : envelope.at("param_groups").as<List>())
    read_group(std::move(group.as<Map>()), state, rows_by_id);
  for (auto& [key, value] : envelope.at("state").as<Map>()) {
    const std::size_t* const known = rows_by_id.find(key);
    std::size_t row = known == nullptr ? kNoRow : *known;
    // Distributed checkpoints turn integer keys into text.
    if (row == kNoRow && key.is_name() && !state.has_names) row = state.find(key.name());
    if (row == kNoRow && state.groups.empty() && key.is_name() && value.is<Map>())
      row = state.add_row(key.name());
    if (row == kNoRow) {
      state.global.insert(key, std::move(value));
    } else if (value.is<Map>()) {
      state.set_state(row, std::move(value.as<Map>()));
    } else {
      raise(mismatch(Code::wrong_type, {state.name(row)}, "its state is", to_string(value),
                     "a dict"));
    }
  }
  if (const Value* schema = envelope.find(kSchemaKey)) {
    state.kind = schema->as<Map>().at("kind").as<std::string>();
    state.version = schema->as<Map>().at("version").as<std::int64_t>();
    envelope.erase(kSchemaKey);
  }
  if (const Value* settings = envelope.find(kSettingsKey)) {
    for (const auto& [key, value] : settings->as<Map>()) state.global[key] = value;
    envelope.erase(kSettingsKey);
  }
  envelope.erase("state");
  envelope.erase("param_groups");
  envelope.subclass.reset();
  if (!envelope.empty()) state.global.insert(kEnvelopeKey, std::move(envelope));
  return state;
}

Value to_python(const StateTable& state) {
  const std::optional<Schema> schema = schema_for(state);
  StateTable forms = in_python_forms(state, schema);
  Map states;
  for (std::size_t row = 0; row < forms.size(); ++row) {
    // With no groups to list the ids, only a name can say whose state it is.
    if (forms.cells(row).size() > 0 || state.groups.empty())
      states.insert(state.groups.empty() ? Key(state.name(row)) : id_of(state, row),
                    forms.state(row));
  }
  List groups;
  for (StateTable::Group& group : forms.groups) {
    List ids;
    List names;
    for (const std::size_t row : group.rows) {
      ids.emplace_back(id_of(state, row));
      names.emplace_back(state.name(row));
    }
    if (!group.options.insert("params", std::move(ids)) ||
        (state.has_names && !group.options.insert("param_names", std::move(names)))) {
      fail(Code::unsupported,
           "a group has an option named params or param_names, which PyTorch reserves");
    }
    groups.emplace_back(std::move(group.options));
  }
  Map envelope{{"state", {}}, {"param_groups", {}}};
  if (Map settings = schema ? take_settings(forms.global, rules_of(*schema)) : Map();
      !settings.empty())
    envelope[kSettingsKey] = std::move(settings);
  for (auto& [key, value] : forms.global) {
    if (key == Key(kEnvelopeKey) && value.is<Map>()) {
      for (auto& [other, item] : value.as<Map>()) envelope.insert(other, std::move(item));
    } else if (!states.insert(key, std::move(value))) {
      fail(Code::unsupported, "the optimizer-wide key ", to_string(key),
           " is also a parameter's id");
    }
  }
  const bool is_wrapper = schema && rules_of(*schema).spec.wrapper;
  if (state.version > 1 || (state.version == 1 && (!is_shipped(state.kind) || is_wrapper))) {
    envelope[kSchemaKey] = Map{{"kind", state.kind}, {"version", state.version}};
  }
  envelope["state"] = std::move(states);
  envelope["param_groups"] = std::move(groups);
  return envelope;
}

Map& envelope_of(StateTable& state) {
  state.global.insert(kEnvelopeKey, Map());
  return state.global.at(kEnvelopeKey).as<Map>();
}

Value take_from_envelope(StateTable& state, const char* key) {
  Map& envelope = envelope_of(state);
  Value taken = envelope.contains(key) ? std::move(envelope.at(key)) : Value();
  envelope.erase(key);
  if (envelope.empty()) state.global.erase(kEnvelopeKey);
  return taken;
}

void put_record(Entry& entry, const char* key, Map record) {
  auto* const table = std::get_if<StateTable>(&entry);
  Map* const holder = table ? &envelope_of(*table) : std::get<Value>(entry).get_if<Map>();
  if (holder != nullptr) (*holder)[key] = std::move(record);
}

Value take_record(Entry& entry, const char* key) {
  if (auto* const table = std::get_if<StateTable>(&entry)) return take_from_envelope(*table, key);
  Map* const map = std::get<Value>(entry).get_if<Map>();
  if (map == nullptr || !map->contains(key)) return {};
  Value record = std::move(map->at(key));
  map->erase(key);
  return record;
}

bool has_entries(const Value& root) {
  const Map* const top = root.get_if<Map>();
  const auto is_entry = [](const Map::value_type& item) {
    return item.first.is_name() && !item.first.name().empty();
  };
  const auto is_tensor = [](const Map::value_type& item) {
    return info_of(item.second).has_value();
  };
  return top != nullptr && !top->subclass && !is_python_optimizer(root) &&
         std::ranges::all_of(*top, is_entry) && !std::ranges::all_of(*top, is_tensor);
}

Document document_of(Value root) {
  const auto entry_of = [](Value& value) {
    return is_python_optimizer(value) ? Entry(from_python(std::move(value.as<Map>())))
                                      : Entry(std::move(value));
  };
  Document document;
  if (!has_entries(root)) {
    document.insert(kRootEntry, entry_of(root));
    return document;
  }
  for (auto& [key, value] : root.as<Map>()) document.insert(key.name(), entry_of(value));
  return document;
}

Value root_of(const Document& document) {
  Map top;
  for (const auto& [name, entry] : document) {
    const auto* const state = std::get_if<StateTable>(&entry);
    Value value = state != nullptr ? as_class_saves(*state) : std::get<Value>(entry);
    if (name == kRootEntry && document.size() == 1) return value;
    top.insert(name, std::move(value));
  }
  return top;
}

}  // namespace optstate::detail
