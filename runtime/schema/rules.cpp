#include "schema/rules.hpp"

#include <algorithm>

#include "schema/embedded.hpp"
#include "schema/interpreter.hpp"

namespace optstate {
namespace detail {
namespace {

class RulesBuilder {
 public:
  RulesBuilder(const RuleSource& source, SchemaRules& rules) : source_(source), rules_(rules) {}

  TableRules table(const TableSpec* spec, bool always_open) {
    TableRules table;
    table.spec = spec != nullptr ? spec : &TableTraits<NoFields>::spec;
    table.open = always_open || table.spec->open;
    for (std::size_t slot = 0; slot < table.spec->fields.size(); ++slot)
      table.fields.push_back(field(*spec, slot));
    for (FieldRules& field : table.fields) {
      table.has_conditions = table.has_conditions || field.when || field.table.has_conditions;
      std::ranges::find(table.fields, field.wire, &FieldRules::wire)
          ->alternatives.push_back(field.slot);
      table.needs_initialize =
          table.needs_initialize || field.spec.initialize || field.table.needs_initialize;
      table.is_tuple = field.wire.key.empty() && !field.wire.is_plain();
      for (const FieldRules& other : table.fields) note_neighbour(field, other);
    }
    return table;
  }

  Rule rule(Formula formula, std::string_view text) {
    rules_.uses_totals = rules_.uses_totals || formula.reads.params;
    rules_.uses_names = rules_.uses_names || formula.reads.name;
    return {std::move(formula), text, count_++};
  }

 private:
  static void note_neighbour(FieldRules& field, const FieldRules& other) {
    const std::optional<std::size_t> shared = shared_steps(field.wire, other.wire);
    if (!shared) return;
    field.shares_key = field.shares_key || &other != &field;
    std::vector<std::size_t>& sizes = field.tuple_sizes;
    sizes.resize(field.wire.path.size());
    for (std::size_t step = 0; step < std::min({*shared + 1, sizes.size(), other.wire.path.size()});
         ++step)
      sizes[step] = std::max(sizes[step], other.wire.path[step].index.value_or(0) + 1);
  }

  FieldRules field(const TableSpec& owner, std::size_t slot) {
    const FieldSpec& spec = owner.fields[slot];
    FieldRules field{spec, slot,
                     expression::parse_wire_name(spec.wire.empty() ? spec.name : spec.wire),
                     placement_of(spec)};
    for (const auto& [attribute, member] : {std::pair(Attribute::when, &FieldRules::when),
                                            {Attribute::check, &FieldRules::check},
                                            {Attribute::init, &FieldRules::init},
                                            {Attribute::shape, &FieldRules::shape},
                                            {Attribute::dtype, &FieldRules::dtype},
                                            {Attribute::length, &FieldRules::length},
                                            {Attribute::item_when, &FieldRules::item_when}}) {
      if (text_of(spec, attribute).empty()) continue;
      field.*member = rule(source_.formula(owner, slot, attribute), text_of(spec, attribute));
    }
    for (const std::string& word : expression::split_names(spec.values)) {
      field.values.finite |= word == "finite";
      field.values.non_negative |= word == "non_negative";
      field.values.positive |= word == "positive";
    }
    field.table = table(spec.table, false);
    for (const std::string& alias : expression::split_names(spec.was))
      field.aliases.push_back(expression::parse_wire_name(alias));
    field.is_numbered = field.wire.is_numbered() ||
                        std::ranges::any_of(field.aliases, &expression::WireName::is_numbered);
    for (const std::string& choice : expression::split_names(spec.choices))
      field.choices.push_back(spec.choices.substr(spec.choices.find(choice), choice.size()));
    if (spec.fallback.empty()) return field;
    field.fallback = spec.container > Container::list ? Map() : source_.fallback(owner, slot);
    return field;
  }

  const RuleSource& source_;
  SchemaRules& rules_;
  std::size_t count_ = 0;
};

}  // namespace

bool FieldRules::is_stored_at(const Key& key) const {
  const auto names = [&](const expression::WireName& name) {
    return key.is_name() && expression::matches_key(name.key, key.name());
  };
  return names(wire) || std::ranges::any_of(aliases, names);
}

const FieldRules* TableRules::find(std::string_view name) const {
  for (const FieldRules& field : fields) {
    if (field.spec.name == name) return &field;
  }
  return nullptr;
}

Formula CompiledRules::formula(const TableSpec& table, std::size_t slot,
                               Attribute attribute) const {
  const auto rule = std::ranges::find_if(rules_, [&](const Listed& listed) {
    return listed.table == &table && listed.slot == slot && listed.attribute == attribute;
  });
  return {rule->reads, rule->function};
}

Value CompiledRules::fallback(const TableSpec& table, std::size_t slot) const {
  const auto defaults = std::ranges::find(defaults_, &table, [](const auto& d) { return d.first; });
  const Value* const value = defaults->second.find(table.fields[slot].name);
  return value == nullptr ? Value() : *value;
}

}  // namespace detail

Schema::Schema(const detail::SchemaSpec& spec, detail::SchemaHooks hooks) {
  detail::CompiledRules compiled;
  const detail::Interpreter interpreter(
      spec, hooks.work_limit == 0 ? nullptr
                                  : std::make_shared<std::atomic<std::int64_t>>(hooks.work_limit));
  const detail::RuleSource* source = &interpreter;
  if (hooks.list_rules != nullptr) {
    hooks.list_rules(compiled);
    source = &compiled;
  }
  const auto rules =
      std::make_shared<detail::SchemaRules>(detail::SchemaRules{spec, std::move(hooks)});
  detail::RulesBuilder builder(*source, *rules);
  rules->global = builder.table(spec.global, /*always_open=*/true);
  rules->group = builder.table(spec.group, /*always_open=*/true);
  rules->state = builder.table(spec.state, /*always_open=*/false);
  if (!spec.check.empty()) rules->check = builder.rule(source->check(), spec.check);
  if (!rules->hooks.is_stand_in) rules->encoded = detail::encode_schema(spec);
  rules_ = rules;
}

std::string_view Schema::kind() const { return rules_->spec.kind; }
std::int64_t Schema::version() const { return rules_->spec.version; }

}  // namespace optstate
