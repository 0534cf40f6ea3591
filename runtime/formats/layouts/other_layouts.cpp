#include "formats/layouts/other_layouts.hpp"

#include <algorithm>
#include <limits>

#include "device/transfer.hpp"
#include "formats/layouts/python_layout.hpp"
#include "formats/native/native.hpp"
#include "schema/flat.hpp"
#include "schema/flat_keys.hpp"
#include "schema/identity.hpp"
#include "schema/wire.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

std::int64_t count_at(const Map& archive, const char* key) {
  return to_integer(archive.at(key), 0, static_cast<std::int64_t>(archive.size()));
}

// Moves values that stand under a field's own name to its wire name.
Map under_wire_names(const Map& saved, const TableRules& table) {
  Map record;
  Map rest;
  for (const auto& [key, value] : saved) {
    const FieldRules* const field = key.is_name() ? table.find(key.name()) : nullptr;
    const bool moves = field != nullptr && field->spec.type != FieldType::table &&
                       !declared_keys(table, key.name());
    (moves ? record : rest).insert(key, value);
  }
  if (record.empty()) return saved;
  Map wire = to_wire(table, Record(*table.spec, std::move(record)));
  for (auto& [key, value] : rest) {
    if (Value& slot = wire[key]; slot.is<None>()) slot = std::move(value);
  }
  return wire;
}

void require_known_options(const StateTable& state, const Schema& schema) {
  if (!better_kind(state, schema).empty()) return;  // The load will say so, which is clearer.
  Problems problems;
  for (std::size_t i = 0; i < state.groups.size(); ++i) {
    for (const auto& entry : state.groups[i].options) {
      const std::string key = to_string(entry.first);
      if (declared_keys(rules_of(schema).group, key)) continue;
      problems.push_back(
          {.code = Code::unexpected,
           .path = {"param_groups", i, key},
           .message = "is not in the schema; if it is a field's name in this archive, add was: \"" +
                      key + "\""});
    }
  }
  if (!problems.empty()) throw Error("", std::move(problems));
}

StateTable from_embedded_file(const Value& tensor) {
  const at::Tensor bytes = fetch_now(tensor, /*verify=*/true, 0).contiguous();
  const std::shared_ptr<File> file = File::scratch();
  file->write(0, {static_cast<const std::byte*>(bytes.const_data_ptr()), bytes.nbytes()});
  Document document = read_native(file);
  auto* const state =
      document.empty() ? nullptr : std::get_if<StateTable>(&document.begin()->second);
  if (state == nullptr) fail(Code::missing, "it holds no optimizer");
  return std::move(*state);
}

// What stands before the optimizer's own keys, such as "optim.".
std::optional<std::string> flat_prefix(const Map& keys) {
  std::optional<std::string> prefix;
  if (!std::ranges::all_of(keys, &Key::is_name, &Map::value_type::first)) return prefix;
  for (const auto& entry : keys) {
    const std::string& key = entry.first.name();
    if (key.ends_with(".param_group_id")) return "";
    const std::size_t at = key.find(kGroupSection);
    if (at == std::string::npos || (at > 0 && key[at - 1] != '.')) continue;
    if (prefix && *prefix != key.substr(0, at)) {
      fail(Code::ambiguous, "its flat keys hold several optimizers: ", *prefix, " and ",
           key.substr(0, at));
    }
    prefix = key.substr(0, at);
  }
  return prefix;
}

// DCP's keys over a whole state_dict(): `param_groups.0.params` and `state.0.exp_avg`.
StateTable from_numbered_groups(const Flat& flat) {
  List groups;
  Dict<Key> ids;
  while (const Value* members = flat.find(c10::str(kGroupSection, groups.size(), ".params"))) {
    groups.emplace_back(Map());
    Value copy = *members;
    for (const Value& id : to_items(copy)) {
      const Key key = id.is<std::string>() ? Key(id.as<std::string>()) : Key(id.as<std::int64_t>());
      ids.insert(key_text(key), key);
    }
  }
  Map states;
  for (const auto& [key, value] : flat) {
    const bool is_state = key.starts_with(kStateSection);
    const std::string rest = key.substr((is_state ? kStateSection : kGroupSection).size());
    const std::size_t dot =
        is_state ? owner_length(rest, ids).value_or(std::string::npos) : rest.find('.');
    const std::size_t group = is_state ? 0 : std::strtoull(rest.c_str(), nullptr, 10);
    if (dot == std::string::npos || group >= groups.size()) {
      raise(
          {.code = Code::unexpected, .path = {key}, .message = "belongs to no parameter or group"});
    }
    if (is_state) states.insert(ids.at(rest.substr(0, dot)), Map());
    (is_state ? states.at(ids.at(rest.substr(0, dot))) : groups[group])
        .as<Map>()
        .insert(rest.substr(dot + 1), value);
  }
  Value envelope = Map{{"state", std::move(states)}, {"param_groups", std::move(groups)}};
  if (!is_python_optimizer(envelope))
    fail(Code::bad_format, "its flat keys do not list the groups' members");
  return from_python(std::move(envelope.as<Map>()));
}

bool is_child_module(const Map::value_type& item) {
  const std::string name = key_text(item.first);
  const Map* const child = item.second.get_if<Map>();
  return child != nullptr && !child->subclass && name != "_extra_state" &&
         name.find('.') == std::string::npos && std::ranges::all_of(*child, [](const auto& inner) {
           return info_of(inner.second) || is_child_module(inner);
         });
}

void add_dotted(const std::string& name, const Value& value, bool is_child, Map& flat) {
  if (is_child) {
    for (const auto& [key, inner] : value.as<Map>())
      add_dotted(name + "." + key_text(key), inner, inner.is<Map>(), flat);
  } else if (!flat.insert(name, value)) {
    raise({.code = Code::ambiguous, .path = {name}, .message = "two tensors have this name"});
  }
}

}  // namespace

void name_nested_tensors(Value& saved, const std::function<NamedTensors()>& live) {
  const Map* const top = saved.get_if<Map>();
  if (top == nullptr || top->subclass || std::ranges::none_of(*top, is_child_module)) return;
  Dict<bool> own;
  for (const NamedTensors named = live(); const auto& item : named.items)
    own.insert(item.first, true);
  Map flat;
  for (const auto& item : *top)
    add_dotted(key_text(item.first), item.second,
               is_child_module(item) && !own.contains(item.first), flat);
  saved = std::move(flat);
}

bool is_libtorch_archive(const Map& root) {
  return (root.size() == 1 && root.contains(kEmbeddedKey) && info_of(root.at(kEmbeddedKey))) ||
         (root.contains("pytorch_version") && root.contains("state") &&
          root.contains("param_groups"));
}

StateTable from_libtorch_archive(const Map& root, const Schema* schema) {
  if (root.size() == 1) return from_embedded_file(root.at(kEmbeddedKey));
  StateTable state;
  state.has_names = false;
  const Map& groups = root.at("param_groups").as<Map>();
  const Map& states = root.at("state").as<Map>();
  Dict<std::size_t> rows_by_address;
  for (std::int64_t g = 0; g < count_at(groups, "param_groups/size"); ++g) {
    const Map& saved = groups.at(c10::str("param_groups/", g)).as<Map>();
    StateTable::Group& group = state.groups.emplace_back();
    const Map& options = saved.at("options").as<Map>();
    group.options =
        schema == nullptr ? options : under_wire_names(options, rules_of(*schema).group);
    for (std::int64_t p = 0; p < count_at(saved, "params/size"); ++p) {
      const auto& address = saved.at(c10::str("params/", p)).as<std::string>();
      if (rows_by_address.insert(address, state.size())) {
        Map fields = states.contains(address) ? states.at(address).as<Map>() : Map();
        if (schema != nullptr) fields = under_wire_names(fields, rules_of(*schema).state);
        state.add_row(std::to_string(state.size()), {.state = std::move(fields)});
      }
      group.rows.push_back(rows_by_address.at(address));
    }
  }
  if (schema != nullptr) require_known_options(state, *schema);
  return state;
}

bool has_flat_optimizer(const Map& keys) { return flat_prefix(keys).has_value(); }

StateTable from_flat_keys(const Map& keys, const Schema* schema) {
  const std::string prefix = flat_prefix(keys).value_or("");
  const bool by_param = std::ranges::any_of(
      keys, [](const auto& entry) { return entry.first.name().ends_with(".param_group_id"); });
  Flat flat;
  for (const auto& [key, value] : keys) {
    if (!key.name().starts_with(prefix)) continue;
    const std::string rest = key.name().substr(prefix.size());
    if (by_param || rest.starts_with(kStateSection) || rest.starts_with(kGroupSection) ||
        (rest.starts_with(kGlobalSection) && !keys.contains(prefix + "param_groups.0.params")))
      flat.insert(rest, value);
  }
  if (!by_param && flat.contains("param_groups.0.params")) return from_numbered_groups(flat);
  // Options are compared between a group's members, which takes their values.
  for (auto& [key, value] : flat) {
    if (value.is<Stored>() && !number_of(value).is<None>())
      value = fetch_now(value, /*verify=*/true, 1);
  }
  if (schema != nullptr) return unflatten_table(flat, *schema);
  for (const std::string& kind : schema_kinds()) {
    try {
      StateTable state = unflatten_table(flat, *find_schema(kind));
      if (infer_kind(state) == kind) return state;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): then it is of another kind.
    }
  }
  fail(Code::ambiguous,
       "its keys are flat, and only a schema can tell options from state; name the optimizer's "
       "kind");
}

// Parameters whose options have the same names are of one kind.
Dict<Map> flat_keys_by_kind(const Map& keys) {
  Dict<std::string> options;  // By parameter.
  for (const auto& [key, value] : keys) {
    if (!key.name().starts_with(kGroupSection)) continue;
    const std::string rest = key.name().substr(kGroupSection.size());
    const std::size_t dot = std::min(rest.rfind('.'), rest.size());
    options[rest.substr(0, dot)] += rest.substr(dot);
  }
  Dict<Map> alike;
  for (const auto& [key, value] : keys) {
    const std::string rest = key.name().substr(key.name().find('.') + 1);
    const std::optional<std::size_t> length = owner_length(rest, options);
    if (!length)
      raise({.code = Code::unexpected, .path = {key}, .message = "belongs to no parameter"});
    alike[options.at(rest.substr(0, *length))].insert(key, value);
  }
  Dict<Map> by_kind;
  for (const auto& [names, part] : alike) {
    Map& same_kind = by_kind[infer_kind(from_flat_keys(part, nullptr))];
    for (const auto& [key, value] : part) same_kind.insert(key, value);
  }
  return by_kind;
}

}  // namespace optstate::detail
