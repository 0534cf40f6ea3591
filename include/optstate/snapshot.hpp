// An optimizer's state as the typed structs of its schema.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "optstate/detail/typed_state.hpp"
#include "optstate/flat.hpp"
#include "optstate/keyed.hpp"
#include "optstate/schema.hpp"

namespace optstate {

/// An optimizer's state, in the structs that optstatec generated for the schema `S`.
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

template <class S, class Source>
Snapshot<S> snapshot_of(const Source& source) {
  struct Sink final : RecordSink {
    void start(Record& global, std::size_t params, bool has_membership) override {
      Compiled<S>::unflatten(global, typed.global);
      typed.state.reserve(params);
      typed.has_membership = has_membership;
    }
    void add_group(std::vector<std::string> params, Record& options) override {
      typed.groups.push_back({std::move(params), unflattened<S, typename S::Group>(options),
                              std::move(options.extra)});
    }
    void add_state(const std::string& name, Record& state) override {
      Compiled<S>::unflatten(state, typed.state[name]);
    }
    Snapshot<S> typed;
  } sink;
  read_records(source, schema_of<S>(), sink);
  return std::move(sink.typed);
}

template <class S>
Record record_of(const typename Snapshot<S>::Group& group) {
  Record options = flattened<S>(group.options);
  options.extra = group.extra;
  return options;
}

/// Borrows the snapshot.
template <class S>
Records records_of(const Snapshot<S>& typed) {
  return [&typed](RecordSink& sink) {
    Record global = flattened<S>(typed.global);
    sink.start(global, typed.state.size(), typed.has_membership);
    for (const auto& group : typed.groups) {
      Record options = record_of<S>(group);
      sink.add_group(group.params, options);
    }
    Record record(TableTraits<typename S::State>::spec);
    for (const auto& [name, state] : typed.state) {
      record.clear();
      Compiled<S>::flatten(state, record);
      sink.add_state(name, record);
    }
  };
}

/// By the generated validation alone. Where this is false, validate_records() has the last word,
/// and words the problems. May throw rule::Undefined.
template <class S>
bool is_plainly_valid(const Snapshot<S>& typed, const NamedTensors& named_parameters) {
  Record wide = flattened<S>(typed.global);
  std::vector<Record> options;
  std::vector<const at::Tensor*> params;
  ParamFinder finder(named_parameters);
  Totals totals;
  for (const auto& group : typed.groups) {
    options.push_back(record_of<S>(group));
    for (const std::string& name : group.params) {
      if (params.emplace_back(finder.find(name)) == nullptr) return false;
      if constexpr (Compiled<S>::kReadsParams) totals.add(info_of(*params.back()));
    }
  }
  if (!settle_options(schema_of<S>(), wide, options)) return false;
  const auto global = unflattened<S, typename S::Global>(wide);
  std::vector<bool> checked(typed.state.size());
  std::size_t next = 0;
  auto param = params.begin();
  for (std::size_t i = 0; i < options.size(); ++i) {
    const auto group = unflattened<S, typename S::Group>(options[i]);
    for (const std::string& name : typed.groups[i].params) {
      const Surroundings<S> in{**param++, group, global, totals, name};
      const bool in_order = next < checked.size() && typed.state.begin()[next].first == name;
      const std::size_t position = in_order ? next : typed.state.position(name);
      if (position == checked.size()) continue;
      if (SchemaTraits<S>::spec.first_param_only && param != params.begin() + 1) return false;
      if (!Compiled<S>::validate(typed.state.begin()[position].second, in)) return false;
      checked[position] = true;
      next = position + 1;
    }
  }
  return checked == std::vector<bool>(checked.size(), true);
}

}  // namespace detail

/// Converts a StateDict to the schema's structs. Tensors are shared, not copied.
template <class S>
Snapshot<S> snapshot(const StateDict& state) {
  return detail::snapshot_of<S>(state);
}

/// The result's tensors share memory with the live ones, and all else is copied. Throws Error if
/// `S` is not the optimizer's schema.
template <class S>
Snapshot<S> snapshot(const Keyed& optimizer) {
  return detail::snapshot_of<S>(optimizer);
}

/// The inverse of snapshot(), for Keyed::load_state_dict().
template <class S>
StateDict state_dict(const Snapshot<S>& typed) {
  return detail::state_dict_of(detail::records_of(typed), schema_of<S>());
}

template <class S>
Flat flatten(const Snapshot<S>& typed, FlatLayout layout = FlatLayout::by_param) {
  return detail::flatten_records(detail::records_of(typed), schema_of<S>(), layout);
}

template <class S>
Snapshot<S> unflatten(const Flat& flat) {
  return detail::snapshot_of<S>(flat);
}

template <class S>
Problems validate(const Snapshot<S>& typed, const NamedTensors& named_parameters) {
  if constexpr (!requires { detail::SchemaTraits<S>::predicate; } &&
                detail::SchemaTraits<S>::spec.check.empty()) {
    try {
      if (detail::is_plainly_valid(typed, named_parameters)) return {};
    } catch (const detail::rule::Undefined&) {  // NOLINT(bugprone-empty-catch): described below.
    }
  }
  return detail::validate_records(detail::records_of(typed), schema_of<S>(), named_parameters);
}

}  // namespace optstate
