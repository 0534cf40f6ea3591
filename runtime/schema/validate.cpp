#include "schema/validate.hpp"

#include "optstate/detail/typed_state.hpp"
#include "schema/embedded.hpp"
#include "schema/identity.hpp"
#include "schema/wrapping.hpp"

namespace optstate {
namespace detail {
namespace {

Record checked_global(const SchemaRules& rules, const Map& wire, const Map* first_options,
                      const Leniency& leniency, Findings& findings) {
  Record options = rules.group.blank();
  if (first_options != nullptr && !rules.global.fields.empty()) {
    Findings reported_later;
    Case alone;
    conform(rules.group, *first_options, alone, {}, {}, {.types_only = true}, reported_later,
            options);
  }
  const Seen seen(options);
  Case in(nullptr, first_options != nullptr ? &seen : nullptr);
  Record record = rules.global.blank();
  conform(rules.global, wire, in, {}, Trail("global"), leniency, findings, record);
  return record;
}

}  // namespace

Map global_of(const StateTable& state, const SchemaRules& rules, Findings& findings) {
  Map global = state.global;
  for (const FieldRules& field : rules.global.fields) {
    const auto holds = [&](const auto& entry) { return field.is_stored_at(entry.first); };
    if (state.groups.empty() || std::ranges::any_of(global, holds)) continue;
    const auto found = std::ranges::find_if(state.groups.front().options, holds);
    if (found == state.groups.front().options.end()) continue;
    const Key& key = found->first;
    if (std::ranges::any_of(rules.group.fields,
                            [&](const FieldRules& option) { return option.is_stored_at(key); }))
      continue;
    const auto comparable = [](const Value& v) {
      return number_of(v).is<None>() ? Value(to_string(v)) : number_of(v);
    };
    const auto differs = [&](const StateTable::Group& group) {
      return group.options.contains(key) &&
             comparable(group.options.at(key)) != comparable(found->second);
    };
    if (std::ranges::any_of(state.groups, differs))
      findings.problems.push_back({.code = Code::ambiguous,
                                   .path = {"global", key},
                                   .message = "is in the file's groups, which disagree about it"});
    global.insert(key, found->second);
    findings.notes.push_back(
        {.path = {"global", key}, .message = "is taken from the file's groups"});
  }
  return global;
}

void require_fit_param(const SchemaRules& rules, Case& in) {
  const Question question{&in};
  if (!rules.check || !question.can_answer(*rules.check) || question.holds(*rules.check)) return;
  fail(Code::bad_value,
       in.param()
           ? c10::str("is ", dtype_name(in.param()->dtype), shape_text(in.param()->shape), ", but ")
           : "does not suit: ",
       rules.spec.kind, " needs ", rules.check->text);
}

Validator::Validator(const Schema& schema, const Map& global, const Map* first_options,
                     const Leniency& leniency, Findings& findings)
    : cases(checked_global(rules_of(schema), global, first_options, leniency, findings)),
      rules_(rules_of(schema)),
      leniency_(leniency),
      findings_(findings),
      state_(rules_.state.blank()) {}

Record Validator::options(const Map& wire, std::size_t group, const Leniency& leniency) {
  Record record = rules_.group.blank();
  conform(rules_.group, wire, cases.of_options(), {}, Trail("param_groups") / group, leniency,
          findings_, record);
  return record;
}

void Validator::add_group(const Map& wire) {
  Leniency leniency = leniency_;
  leniency.notes_defaults =
      false;  // An option is no running state, and a change to one is reported.
  cases.add_group(options(wire, cases.group_count(), leniency));
}

Record& Validator::state(const Param& param, const Cells& wire) {
  state_.clear();
  const bool has_state = wire.has_state();
  if (!has_state && !rules_.check) return state_;
  Case& in = cases.of(param.group, param.info, param.is_named ? &param.name : nullptr);
  try {
    if (!leniency_.types_only) require_fit_param(rules_, in);
  } catch (const Error& error) {
    findings_.problems.emplace_back(error.problems().front()).path = {param.name};
    return state_;
  }
  if (!has_state) return state_;
  if (rules_.spec.first_param_only && param.position > 0) {
    findings_.problems.push_back({.code = Code::unexpected,
                                  .path = {param.name},
                                  .message = "has state, which only the first parameter may have"});
  }
  Precedent& precedent = precedents_[&in];
  if (precedent.apply(wire, state_)) return state_;
  const auto count = [&] {
    return findings_.problems.size() + findings_.notes.size() + findings_.ruled.size();
  };
  const std::size_t earlier_findings = count();
  Leniency leniency = leniency_;
  leniency.types_only = leniency.types_only || param.group >= cases.group_count();
  static const at::Tensor unknown;
  conform(rules_.state, wire, in, param.live ? *param.live : unknown, Trail(param.name), leniency,
          findings_, state_);
  if (count() == earlier_findings && !rules_.uses_names) precedent.remember(wire, state_);
  return state_;
}

void Validator::run_predicate(const std::string& name, const at::Tensor& param,
                              const Record& options, const Record& state,
                              Problems& problems) const {
  if (rules_.hooks.predicate == nullptr || state.empty()) return;
  if (const std::optional<std::string> fault = rules_.hooks.predicate(param, options, state))
    problems.push_back({.code = Code::bad_value, .path = {name}, .message = *fault});
}

namespace {

Findings validate_own(const StateTable& state, const Schema& schema, const Leniency& leniency,
                      const ParamOfRow& param_of) {
  const SchemaRules& rules = rules_of(schema);
  Findings findings;
  Validator validator(schema, global_of(state, rules, findings),
                      state.groups.empty() ? nullptr : &state.groups.front().options, leniency,
                      findings);
  for (const StateTable::Group& group : state.groups) {
    validator.add_group(group.options);
    for (std::size_t i = 0; rules.uses_totals && i < group.rows.size(); ++i) {
      if (const auto param = state.layout(group.rows[i]).info()) validator.cases.totals.add(*param);
    }
  }
  const std::vector<std::size_t> groups = state.first_groups();
  Problems refused;
  constexpr std::size_t kMostProblems = 1'000'000;
  for (std::size_t row = 0; row < state.size() && findings.problems.size() < kMostProblems; ++row) {
    state.prefetch_after(row);
    findings.notes.clear();
    const Record& record = validator.state(
        {state.name(row), row, groups[row], state.layout(row).info(), nullptr, state.has_names},
        state.cells(row));
    if (rules.hooks.predicate == nullptr || !param_of || !findings.problems.empty()) continue;
    if (const at::Tensor* param = param_of(row);
        param != nullptr && groups[row] < state.groups.size())
      validator.run_predicate(state.name(row), *param, validator.cases.group(groups[row]), record,
                              refused);
  }
  if (findings.problems.empty()) findings.problems = std::move(refused);
  return findings;
}

}  // namespace

Findings validate_table(const StateTable& state, const Schema& schema, const Leniency& leniency,
                        const ParamOfRow& param_of) {
  if (!rules_of(schema).spec.wrapper || !has_inner(state))
    return validate_own(state, schema, leniency, param_of);
  StateTable own = state;
  const StateTable inner = take_inner(own);
  Findings findings = validate_own(own, schema, leniency, param_of);
  if (const std::optional<Schema> inner_schema = schema_for(inner)) {
    Findings more = validate_table(inner, *inner_schema, leniency, param_of);
    std::ranges::move(more.problems, std::back_inserter(findings.problems));
    std::ranges::move(more.ruled, std::back_inserter(findings.ruled));
  }
  return findings;
}

const at::Tensor* ParamFinder::find(const std::string& name) {
  const std::vector<NamedTensors::Item>& items = named_.items;
  if (next_ < items.size() && items[next_].first == name) return &items[next_++].second;
  if (positions_.empty()) {
    positions_.reserve(items.size());
    for (std::size_t i = 0; i < items.size(); ++i) positions_.insert(items[i].first, i);
  }
  const std::size_t* const position = positions_.find(name);
  if (position == nullptr) return nullptr;
  next_ = *position + 1;
  return &items[*position].second;
}

Problems validate_over(StateTable state, const Schema& schema,
                       const NamedTensors& named_parameters) {
  Problems problems;
  collect_problems("", problems, [&] {
    require_identity(state, schema);
    if (needs_migration(state, schema)) migrate(state, schema);
  });
  if (!problems.empty()) return problems;
  ParamFinder finder(named_parameters);
  std::vector<const at::Tensor*> params;
  for (std::size_t row = 0; row < state.size(); ++row) {
    if (const at::Tensor* param = params.emplace_back(finder.find(state.name(row)))) {
      state.set_layout(row, info_of(*param));
    } else {
      problems.push_back(
          {.code = Code::unexpected, .path = {state.name(row)}, .message = "no such parameter"});
    }
  }
  const ParamOfRow param_of = [&](std::size_t row) {
    return problems.empty() ? params[row] : nullptr;
  };
  const Findings findings = validate_table(state, schema, {}, param_of);
  problems.insert(problems.end(), findings.problems.begin(), findings.problems.end());
  for (const RuledTensor& ruled : findings.ruled) {
    if (!ruled.rule.holds_for(ruled.tensor.as<at::Tensor>())) problems.push_back(ruled.fault());
  }
  return problems;
}

}  // namespace detail

Problems validate(const StateDict& state, const Schema& schema,
                  const NamedTensors& named_parameters) {
  Problems problems;
  detail::StateTable table;
  detail::collect_problems("", problems, [&] { table = detail::table_of(state); });
  return problems.empty() ? validate_over(std::move(table), schema, named_parameters) : problems;
}

}  // namespace optstate
