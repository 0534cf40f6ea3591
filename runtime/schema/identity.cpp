#include "schema/identity.hpp"

#include <algorithm>
#include <array>
#include <limits>

#include "schema/rules.hpp"
#include "state/failure.hpp"

namespace optstate::detail {
namespace {

constexpr std::array<std::string_view, 6> kSchedulerKeys = {
    "initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"};

struct Misfit {
  std::size_t foreign = 0;  // Options and state fields that the schema lacks.
  std::size_t absent = 0;   // Options that a default has to fill in.
  std::size_t flipped = 0;  // `decoupled_weight_decay` is all that tells AdamW from Adam.
  auto operator<=>(const Misfit&) const = default;
};

bool declares(const TableRules& table, const Key& key) {
  return std::ranges::any_of(table.fields,
                             [&](const FieldRules& field) { return field.is_stored_at(key); });
}

// Judged by the first parameter that has state; nothing if none has.
std::optional<std::size_t> foreign_state_fields(const Identity& state, const SchemaRules& rules) {
  if (!state.stepped) return std::nullopt;
  std::size_t count = 0;
  for (std::size_t i = 0; i < state.stepped->size(); ++i)
    count += rules.state.open || declares(rules.state, state.stepped->key(i)) ? 0 : 1;
  return count;
}

Misfit misfit_of(const Identity& state, const Schema& schema) {
  const SchemaRules& rules = rules_of(schema);
  Misfit misfit;
  if (state.options != nullptr) {
    const Map& options = *state.options;
    for (const auto& entry : options) {
      const bool known = declares(rules.group, entry.first) ||
                         std::ranges::count(kSchedulerKeys, to_string(entry.first)) > 0;
      misfit.foreign += known ? 0 : 1;
    }
    const FieldRules* const decoupled = rules.group.find("decoupled_weight_decay");
    const Value* const saved = options.find("decoupled_weight_decay");
    if (decoupled != nullptr && saved != nullptr && decoupled->fallback != *saved)
      misfit.flipped = 1;
    // Adam had `amsgrad` long before these, so a file with one of them and without it is not
    // Adam's.
    const bool is_recent = options.contains("foreach") || options.contains("maximize");
    if (is_recent && rules.group.find("amsgrad") != nullptr && !options.contains("amsgrad") &&
        is_shipped(schema.kind()))
      ++misfit.foreign;
    for (const FieldRules& field : rules.group.fields) {
      const bool may_lack =
          field.spec.hint || field.spec.optional || field.spec.counter || field.when;
      misfit.absent += may_lack || options.contains(field.wire.key) ? 0 : 1;
    }
  }
  misfit.foreign += foreign_state_fields(state, rules).value_or(0);
  return misfit;
}

bool has_coupled_decay(const auto& groups) {
  return std::ranges::any_of(groups, [](const auto& group) {
    const Value* const decoupled = group.options.find("decoupled_weight_decay");
    const Value* const decay = group.options.find("weight_decay");
    return decoupled && *decoupled == false && decay && number_of(*decay) != 0 &&
           number_of(*decay) != 0.0;
  });
}

std::vector<std::string> likely_kinds(const Identity& state) {
  std::vector<std::string> kinds;
  Misfit best{.foreign = std::numeric_limits<std::size_t>::max()};
  for (const std::string& kind : schema_kinds()) {
    if (rules_of(*find_schema(kind)).spec.wrapper) continue;  // Its keys are mostly another's.
    const Misfit misfit = misfit_of(state, *find_schema(kind));
    if (misfit < best) kinds.clear();
    best = std::min(best, misfit);
    if (misfit == best) kinds.push_back(kind);
  }
  return kinds;
}

}  // namespace

Identity::Identity(const StateTable& state)
    : kind(state.kind),
      version(state.version),
      options(state.groups.empty() ? nullptr : &state.groups.front().options),
      couples_decay(has_coupled_decay(state.groups)) {
  for (std::size_t row = 0; row < state.size() && !stepped; ++row) {
    if (state.cells(row).has_state()) stepped = state.cells(row);
  }
}

Identity::Identity(const StateDict& state)
    : kind(state.kind),
      version(state.version),
      options(state.groups.empty() ? nullptr : &state.groups.front().options),
      couples_decay(has_coupled_decay(state.groups)) {
  for (auto param = state.params.begin(); param != state.params.end() && !stepped; ++param) {
    if (const Cells cells(param->second.state); cells.has_state()) stepped = cells;
  }
}

std::string infer_kind(const Identity& state) {
  const std::vector<std::string> kinds = likely_kinds(state);
  if (kinds.size() != 1 || state.options == nullptr) return {};
  const Schema& schema = *find_schema(kinds.front());
  const Misfit misfit = misfit_of(state, schema);
  // Old files lack a few options, and users add keys of their own. Both at once is doubt.
  constexpr std::size_t kMostAbsent = 3;
  const bool only_old = misfit.foreign == 0 && misfit.absent <= kMostAbsent;
  const bool only_extended =
      misfit.absent == 0 && foreign_state_fields(state, rules_of(schema)) == std::size_t{0};
  return only_old || only_extended ? kinds.front() : "";
}

std::string better_kind(const Identity& state, const Schema& schema) {
  // A schema that declares nothing stands for an unknown class, which any keys may belong to.
  const SchemaRules& rules = rules_of(schema);
  if (rules.group.fields.empty() && rules.state.fields.empty()) return {};
  // A user's schema need not list every option of a class that a shipped one describes too.
  const bool fits =
      misfit_of(state, schema).absent == 0 && foreign_state_fields(state, rules).value_or(0) == 0;
  if (rules.spec.wrapper || (fits && !is_shipped(schema.kind()))) return {};
  const std::vector<std::string> kinds = likely_kinds(state);
  if (kinds.empty()) return {};
  const bool better =
      misfit_of(state, *find_schema(kinds.front())).foreign < misfit_of(state, schema).foreign;
  if (!better && state.couples_decay && schema.kind() == "adamw") return "adam";
  return better ? kinds.front() : "";
}

void require_identity(const Identity& state, const Schema& schema) {
  const std::string kind(schema.kind());
  const std::string found =
      state.kind.empty() ? better_kind(state, schema) : std::string(state.kind);
  if (!found.empty() && found != kind) {
    raise(mismatch(Code::wrong_optimizer, {},
                   state.kind.empty() ? "has the keys of" : "holds state of", found, kind));
  }
  const bool too_old = needs_migration(state, schema) && rules_of(schema).hooks.migrate == nullptr;
  const bool too_new = schema.version() != 0 && state.version > schema.version();
  if (too_new || too_old) {
    raise({.code = Code::wrong_version,
           .message = c10::str("was saved by version ", state.version, " of the ", kind,
                               " schema, and this program has version ", schema.version(),
                               too_old ? " with no migration" : "",
                               too_old && !rules_of(schema).spec.migrate.empty()
                                   ? c10::str("; give '", rules_of(schema).spec.migrate,
                                              "' to load_schema() as migrate")
                                   : ""),
           .expected = std::to_string(schema.version()),
           .found = std::to_string(state.version)});
  }
}

bool needs_migration(const Identity& state, const Schema& schema) {
  return state.version != 0 && state.version < schema.version();
}

void migrate(StateTable& state, const Schema& schema) {
  StateDict edited = state_dict_of(state);
  rules_of(schema).hooks.migrate(edited);
  state = table_of(std::move(edited));
  state.version = schema.version();
}

}  // namespace optstate::detail
