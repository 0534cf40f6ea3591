// Generated code against the interpreter, on the schemas that random_schemas.py writes.
#include <bit>
#include <fstream>
#include <random>

#include "random.hpp"
#include "schema/initial.hpp"
#include "schema/validate.hpp"
#include "schema/wire.hpp"
#include "support/support.hpp"

namespace optstate::test {
namespace {

using detail::Record;

template <class S>
const Schema& interpreted() {
  static const auto schema = detail::Access::make<Schema>(detail::SchemaTraits<S>::spec);
  return schema;
}

class Dice {
 public:
  int below(std::size_t count) { return static_cast<int>(engine_() % count); }
  template <class T>
  T pick(const std::vector<T>& items) {
    return items[below(items.size())];
  }

  at::Tensor tensor() {
    return torch::ones(pick<std::vector<std::int64_t>>({{}, {2}, {3, 2}, {0, 2}, {1, 2, 3}}),
                       pick<at::ScalarType>({at::kFloat, at::kFloat, at::kDouble}));
  }

  Value anything() {
    return pick<Value>({None(), true, 0, 2, -1, 1.5, "one", "three", tensor(), tensor(),
                        List{tensor()}, Tuple{1, 2}, Map{{"count", 1}},
                        std::numeric_limits<std::int64_t>::max()});
  }

  Map options(const detail::TableSpec& table) {
    Map map;
    for (const detail::FieldSpec& field : table.fields) {
      const std::array<Value, 5> typed = {
          below(2) == 0, below(5), pick<double>({0, 0.5, 2, -3}), pick<std::string>({"one", "two"}),
          detail::dtype_object(pick<at::ScalarType>({at::kFloat, at::kDouble}))};
      const bool is_typed = field.type <= detail::FieldType::dtype && below(40) > 0;
      map.insert(field.name,
                 is_typed ? typed.at(static_cast<std::size_t>(field.type)) : anything());
    }
    return map;
  }

  // Removes, replaces or adds a value, at any depth.
  void spoil(Map& map) {
    if (map.empty() || below(10) == 0) return void(map["stray"] = 1);
    auto& [key, value] = map.begin()[below(map.size())];
    if (auto* inner = value.get_if<Map>(); inner != nullptr && below(3) > 0) return spoil(*inner);
    if (auto* items = value.get_if<List>(); items != nullptr && below(3) > 0)
      return items->push_back(anything());
    if (below(3) == 0) return void(map.erase(Key(key)));
    value = anything();
  }

 private:
  std::mt19937 engine_{14};
};

// The state under PyTorch's keys, or the text of the error.
Value outcome_of(const std::function<Map()>& action) {
  try {
    return action();
  } catch (const Error& error) {
    return error.what();
  }
}

// One parameter under one group's options.
struct Setting {
  Setting(const Schema& schema, const StateDict& state, const at::Tensor& tensor)
      : rules(detail::rules_of(schema)),
        validator(schema, state.global, &state.groups[0].options, {}, findings),
        param(tensor) {
    validator.add_group(state.groups[0].options);
    validator.cases.totals.add(detail::info_of(param));
  }

  Value completed(Record record, bool is_new) {
    return outcome_of([&] {
      detail::complete(rules.state, record, {&validator.cases.of(0, detail::info_of(param), &name)},
                       param, is_new);
      return detail::to_wire(rules.state, record);
    });
  }

  const detail::SchemaRules& rules;
  detail::Findings findings;
  detail::Validator validator;
  at::Tensor param;
  std::string name = "p";
};

using Tally = std::map<std::string, int>;

// Where the typed code has no answer, Optimizer<S> asks the library.
template <class S>
void compare_typed_state(Setting& setting, const std::optional<typename S::State>& before,
                         Tally& tally) {
  using State = typename S::State;
  using Generated = detail::Compiled<S>;
  const Record start = before ? detail::flattened<S>(*before) : setting.rules.state.blank();
  const Value expected = setting.completed(start, !before);
  Record options = setting.validator.cases.group(0);
  Record wide = setting.validator.cases.global();
  const auto group = detail::unflattened<S, typename S::Group>(options);
  const auto global = detail::unflattened<S, typename S::Global>(wide);
  const detail::Surroundings<S> in{setting.param, group, global, setting.validator.cases.totals,
                                   setting.name};
  State state;
  try {
    state = before ? *before : Generated::create(State(), in);
    if (before) Generated::complete(state, in);
  } catch (const std::runtime_error&) {
    return;
  }
  REQUIRE(expected.is<Map>());
  Record record = setting.rules.state.blank();
  detail::Findings ignored;
  detail::Case unknown;
  detail::conform(setting.rules.state, expected.as<Map>(), unknown, {}, {}, {.types_only = true},
                  ignored, record);
  if (!ignored.problems.empty())
    return;  // An `init` may give what its field cannot be loaded from.
  CHECK(to_wire(setting.rules.state, detail::flattened<S>(state)) ==
        to_wire(setting.rules.state, detail::flattened<S>(detail::unflattened<S, State>(record))));
  ++tally[before ? "completed" : "created"];
}

template <class S>
void compare_typed(const StateDict& state, const Named& params, Dice& dice, Tally& tally) {
  Snapshot<S> typed;
  if (!outcome_of([&] { return typed = snapshot<S>(state), Map(); }).template is<Map>()) return;
  const Names expected =
      lines_of(detail::validate_records(detail::records_of(typed), interpreted<S>(), params));
  CHECK(lines_of(validate(typed, params)) == expected);
  if (!expected.empty() || typed.state.empty()) return;
  try {
    tally["plainly valid"] += detail::is_plainly_valid(typed, params) ? 1 : 0;
  } catch (const detail::rule::Undefined&) {  // NOLINT(bugprone-empty-catch): validate() passed.
  }
  StateDict changed = state;
  changed.groups[0].options = dice.options(*detail::SchemaTraits<S>::spec.group);
  Setting later(interpreted<S>(), changed, params[0].second);
  if (later.findings.problems.empty()) compare_typed_state<S>(later, typed.state.at("p"), tally);
}

template <class S>
void compare_on_random_states(Tally& tally) {
  const detail::SchemaSpec& spec = detail::SchemaTraits<S>::spec;
  Dice dice;
  for (int round = 0; round < rounds(600); ++round) {
    INFO(spec.kind << ", round " << round);
    const Named params = {{"p", dice.tensor()}};
    StateDict state{.kind = std::string(spec.kind),
                    .params = {{"p", {}}},
                    .groups = {{{"p"}, dice.options(*spec.group)}},
                    .global = dice.options(*spec.global)};
    Setting compiled(schema_of<S>(), state, params[0].second);
    Setting reference(interpreted<S>(), state, params[0].second);
    const Value initial = reference.completed(reference.rules.state.blank(), /*is_new=*/true);
    REQUIRE(compiled.completed(compiled.rules.state.blank(), /*is_new=*/true) == initial);
    if (reference.findings.problems.empty()) compare_typed_state<S>(reference, std::nullopt, tally);

    Map& fields = state.params.at("p").state =
        initial.is<Map>() ? initial.as<Map>() : dice.options(*spec.state);
    for (int spoilt = 0; spoilt < 3; ++spoilt, dice.spoil(fields)) {
      INFO(format_tree(state));
      const Names expected = lines_of(validate(state, interpreted<S>(), params));
      REQUIRE(lines_of(validate(state, schema_of<S>(), params)) == expected);
      ++tally[expected.empty() ? "valid" : "refused"];
      for (const std::string& line : expected)
        tally["undefined"] += line.find("cannot be evaluated") != std::string::npos ? 1 : 0;
      compare_typed<S>(state, params, dice, tally);
    }
  }
}

template <class... Schemas>
Tally compare_all() {
  Tally tally;
  (compare_on_random_states<Schemas>(tally), ...);
  return tally;
}

TEST_CASE("generated code and the interpreter give the same state, verdicts and messages",
          "[soak]") {
  Tally tally = compare_all<random0::Random, random1::Random, random2::Random, random3::Random,
                            random4::Random, random5::Random, random6::Random, random7::Random>();
  for (const char* seen :
       {"valid", "refused", "undefined", "plainly valid", "created", "completed"}) {
    INFO(seen);
    CHECK(tally[seen] >= 20);
  }
}

Value read_number(std::istream& in) {
  std::string type;
  std::int64_t bits = 0;
  in >> type >> bits;
  if (type == "real") return std::bit_cast<double>(bits);
  if (type == "bool") return bits != 0;
  return type == "int" ? Value(bits) : Value("undefined");
}

Value answer_to(const Schema& schema, const char* table, std::size_t slot, const Map& operands) {
  const detail::SchemaRules& rules = detail::rules_of(schema);
  const Record options(*rules.spec.group, operands);
  const detail::Seen seen(options);
  detail::Case in(nullptr, &seen);
  const detail::FieldRules& field = *rules.state.find(table);
  try {
    const Value answer =
        detail::Question{&in}.value(*(field.init ? field : field.table.fields.at(slot)).init);
    return answer.is<double>() && std::isnan(answer.as<double>()) ? "nan" : answer;
  } catch (const Error&) {
    return "undefined";
  }
}

TEST_CASE("arithmetic at its edges is Python's, compiled or interpreted") {
  const Schema& schema =
      GENERATE(true, false) ? schema_of<edges::Edges>() : interpreted<edges::Edges>();
  std::ifstream results(OPTSTATE_RANDOM_DIR "/python_results.txt");
  int count = 0;
  for (std::size_t slot = 0; results >> slot; ++count) {
    const Value left = read_number(results);
    const Value right = read_number(results);
    Value expected = read_number(results);
    if (expected.is<double>() && std::isnan(expected.as<double>())) expected = "nan";
    const int reals = (left.is<double>() ? 2 : 0) + (right.is<double>() ? 1 : 0);
    const Map operands = {{left.is<double>() ? "x" : "a", left},
                          {right.is<double>() ? "y" : "b", right},
                          {"p", left},
                          {"q", right}};
    INFO("operation " << slot << " on " << left << " and " << right);
    CHECK(answer_to(schema, std::array{"integers", "mixed", "reversed", "reals"}.at(reals), slot,
                    operands) == expected);
    CHECK(answer_to(schema, "untyped", slot, operands) == expected);
  }
  CHECK(count > 7000);
  CHECK(answer_to(schema, "deep", 0, {{"a", 3}}) == Value(360));
}

}  // namespace
}  // namespace optstate::test
