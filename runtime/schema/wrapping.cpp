#include "schema/wrapping.hpp"

#include <algorithm>

#include "state/failure.hpp"

namespace optstate::detail {
namespace {

StateTable with_same_params(const StateTable& wrapper) {
  StateTable inner = wrapper;
  inner.kind.clear();
  inner.version = 0;
  inner.schema.clear();
  return inner;
}

void share_groups(StateTable& wrapper, const StateTable& inner) {
  const auto is_same_param = [&](std::size_t a, std::size_t b) {
    return wrapper.name(a) == inner.name(b);
  };
  const auto has_same_members = [&](const StateTable::Group& a, const StateTable::Group& b) {
    return std::ranges::equal(a.rows, b.rows, is_same_param);
  };
  if (wrapper.size() != inner.size() ||
      !std::ranges::equal(wrapper.groups, inner.groups, has_same_members))
    fail(Code::wrong_groups,
         "the wrapper and the optimizer inside it have different groups; add each group to both");
  for (std::size_t i = 0; i < inner.groups.size(); ++i) {
    Map options = inner.groups[i].options;
    for (const auto& [key, value] : wrapper.groups[i].options) {
      if (options.insert(key, value) || options.at(key) == value) continue;
      raise({.code = Code::ambiguous,
             .path = {"param_groups", i, key},
             .message = "differs between the wrapper and the optimizer inside it, which share "
                        "their groups; give the wrapper's field another key"});
    }
    wrapper.groups[i].options = std::move(options);
  }
}

}  // namespace

Map declared_among(const Map& entries, const TableRules& table, bool is_wanted) {
  Map chosen;
  for (const auto& entry : entries) {
    const auto holds_it = [&](const FieldRules& field) { return field.is_stored_at(entry.first); };
    if (std::ranges::any_of(table.fields, holds_it) == is_wanted)
      chosen.insert(entry.first, entry.second);
  }
  return chosen;
}

void add_inner(StateTable& wrapper, const StateTable& inner) {
  share_groups(wrapper, inner);
  for (std::size_t row = 0; row < inner.size(); ++row) {
    if (inner.cells(row).size() == 0) continue;
    const std::size_t own = wrapper.find(inner.name(row), row);
    if (own == kNoRow) fail(Code::wrong_groups, "only the inner optimizer has ", inner.name(row));
    Map state = wrapper.state(own);
    state[kInnerKey] = inner.state(row);
    wrapper.set_state(own, std::move(state));
  }
  wrapper.global[kInnerKey] = Map{{"kind", inner.kind},
                                  {"version", inner.version},
                                  {"schema", Bytes{inner.schema}},
                                  {"global", inner.global}};
  wrapper.ruled_tensors.insert(wrapper.ruled_tensors.end(), inner.ruled_tensors.begin(),
                               inner.ruled_tensors.end());
}

StateTable take_inner(StateTable& wrapper) {
  StateTable inner = with_same_params(wrapper);
  const Map& about = wrapper.global.at(kInnerKey).as<Map>();
  inner.kind = about.at("kind").as<std::string>();
  inner.version = about.at("version").as<std::int64_t>();
  inner.schema = about.at("schema").as<Bytes>().data;
  inner.global = about.at("global").as<Map>();
  wrapper.global.erase(kInnerKey);
  for (std::size_t row = 0; row < wrapper.size(); ++row) {
    Map state = wrapper.state(row);
    inner.set_state(row, state.contains(kInnerKey) ? state.at(kInnerKey).as<Map>() : Map());
    state.erase(kInnerKey);
    wrapper.set_state(row, std::move(state));
  }
  return inner;
}

StateTable take_undeclared(StateTable& wrapper, const SchemaRules& rules) {
  StateTable inner = with_same_params(wrapper);
  inner.global = declared_among(wrapper.global, rules.global, false);
  wrapper.global = declared_among(wrapper.global, rules.global);
  for (std::size_t row = 0; row < wrapper.size(); ++row) {
    const Map state = wrapper.state(row);
    inner.set_state(row, declared_among(state, rules.state, false));
    wrapper.set_state(row, declared_among(state, rules.state));
  }
  return inner;
}

}  // namespace optstate::detail
