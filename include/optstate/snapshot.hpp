// An optimizer's state as the typed structs of its schema.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "optstate/flat.hpp"
#include "optstate/keyed.hpp"
#include "optstate/schema.hpp"

namespace optstate {

template <class S>
struct Snapshot {
  struct Group {
    std::vector<std::string> params{};
    typename S::Group options{};
    /// Keys that the schema does not declare, such as a scheduler's `initial_lr`.
    Map extra{};
  };

  std::vector<Group> groups{};
  /// Only parameters that have state.
  Dict<typename S::State> state{};
  typename S::Global global{};
  /// As in StateDict.
  bool has_membership = true;
};

namespace detail {

/// Between PyTorch's keys and records. The first throws Error for a value of the wrong type or an
/// unknown key, and leaves the other rules to validate().
StateDict to_records(const StateDict& state, const Schema& schema);
StateDict from_records(StateDict records, const Schema& schema);

}  // namespace detail

/// Types a StateDict. Tensors are shared, not copied.
template <class S>
Snapshot<S> snapshot(const StateDict& state) {
  StateDict records = detail::to_records(state, schema_of<S>());
  Snapshot<S> typed{.global = detail::from_record<typename S::Global>(std::move(records.global)),
                    .has_membership = state.has_membership};
  for (ParamGroup& group : records.groups) {
    auto& added = typed.groups.emplace_back();
    added.params = std::move(group.params);
    if (const Value* extra = group.options.find(detail::kExtraKey)) added.extra = extra->as<Map>();
    added.options = detail::from_record<typename S::Group>(std::move(group.options));
  }
  typed.state.reserve(records.params.size());
  for (auto& [name, param] : records.params) {
    if (param.state.empty()) continue;
    typed.state.insert(name, detail::from_record<typename S::State>(std::move(param.state)));
  }
  return typed;
}

/// Tensors alias the live ones; all else is copied. Throws Error if `S` is not its schema.
template <class S>
Snapshot<S> snapshot(const Keyed& optimizer) {
  return snapshot<S>(optimizer.state_dict());
}

/// The inverse of snapshot(), for Keyed::load_state_dict().
template <class S>
StateDict state_dict(const Snapshot<S>& typed) {
  StateDict records{.global = detail::to_record(typed.global),
                    .has_membership = typed.has_membership};
  records.params.reserve(typed.state.size());
  for (const auto& group : typed.groups) {
    Map options = detail::to_record(group.options);
    for (const auto& [key, value] : group.extra) {
      Value& extra = options[detail::kExtraKey];
      if (extra.is<None>()) extra = Map();
      extra.as<Map>()[key] = value;
    }
    records.groups.push_back({group.params, std::move(options)});
    for (const std::string& name : group.params) records.params.insert(name, {});
  }
  for (const auto& [name, state] : typed.state)
    records.params[name].state = detail::to_record(state);
  return detail::from_records(std::move(records), schema_of<S>());
}

template <class S>
Flat flatten(const Snapshot<S>& typed, FlatLayout layout = FlatLayout::by_param) {
  return flatten(state_dict(typed), schema_of<S>(), layout);
}

template <class S>
Snapshot<S> unflatten(const Flat& flat) {
  return snapshot<S>(unflatten(flat, schema_of<S>()));
}

template <class S>
Problems validate(const Snapshot<S>& typed, const NamedTensors& named_parameters) {
  return validate(state_dict(typed), schema_of<S>(), named_parameters);
}

}  // namespace optstate
