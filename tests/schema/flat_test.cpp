// flatten() and unflatten(), in both layouts.
#include <optstate/schemas/adamw.hpp>
#include <optstate/schemas/rowwiseadagrad.hpp>
#include <random>

#include "optstate/schemas/soap.hpp"
#include "support/support.hpp"

namespace optstate::test {
namespace {

const Schema& adamw() { return schema_of<schemas::adamw::AdamW>(); }

StateDict two_groups(int steps = 1) {
  const Named params = make_params({{"l.2", {2}}, {"l.10", {2}}, {"l.2.lr", {2}}});
  Keyed optimizer = make_keyed<torch::optim::AdamW>(
      params, torch::optim::AdamWOptions(),
      {{{"l.2", "l.10"}, {{"lr", 0.1}}}, {{"l.2.lr"}, {{"lr", 0.2}}}});
  train(optimizer.optimizer(), params, 0, steps);
  return optimizer.state_dict();
}

Flat shuffled(const Flat& flat, std::mt19937& random) {
  std::vector<Flat::value_type> entries(flat.begin(), flat.end());
  std::ranges::shuffle(entries, random);
  Flat out;
  for (auto& [key, value] : entries) out.insert(key, value);
  return out;
}

std::string flatten_error(const StateDict& state, const Schema& schema = adamw()) {
  return lines_of(error_of([&] { flatten(state, schema); })).at(0);
}

TEST_CASE("a scheduler's key stays an option in flat keys, also if it is NaN or a tensor") {
  StateDict state = two_groups(GENERATE(0, 1));
  state.groups[0].options["initial_lr"] = std::nan("");
  state.groups[0].options["mask"] = torch::arange(3);
  CHECK(frozen(unflatten(
            flatten(state, adamw(), GENERATE(FlatLayout::by_param, FlatLayout::by_section)),
            adamw())) == frozen(state));
}

TEST_CASE("a key that is both option and state needs the layout with sections") {
  const Schema& soap = schema_of<schemas::soap::Soap>();
  const StateDict state{.params = {{"w", {.state = {{"precondition_frequency", 1}}}}},
                        .groups = {{{"w"}, {{"precondition_frequency", 99}}}}};
  CHECK_THAT(flatten_error(state, soap),
             ContainsSubstring("is the key of both an option and a state field"));
  CHECK(frozen(unflatten(flatten(state, soap, FlatLayout::by_section), soap)) == frozen(state));
}

TEST_CASE("flatten refuses a reserved key and an empty group") {
  StateDict state = two_groups();
  state.groups[1].options["id"] = 7;
  CHECK(flatten_error(state) ==
        "param_groups[1]: id is a reserved key, which this flat layout cannot express");
  CHECK(unflatten(flatten(state, adamw(), FlatLayout::by_section), adamw())
            .groups[1]
            .options.at("id") == Value(7));
  state = two_groups();
  state.groups.emplace_back();
  CHECK_THAT(flatten_error(state), ContainsSubstring("param_groups[2]: is empty"));
  state = two_groups();
  state.global["warmup"] = 3;
  state.global["param_group_id"] = 1;
  CHECK_THAT(flatten_error(state),
             ContainsSubstring("param_group_id would be read back as a parameter's"));
}

TEST_CASE("optimizer-wide state passes through flat keys") {
  StateDict state = two_groups();
  state.global = {{"warmup", 3}, {"moving.mean", torch::ones({2})}};
  const Flat flat =
      flatten(state, schema_of(state.kind), GENERATE(FlatLayout::by_param, FlatLayout::by_section));
  CHECK(flat.at("global.warmup") == 3);
  CHECK(frozen(unflatten(flat, schema_of(state.kind))) == frozen(state));
}

TEST_CASE("flat keys load in any order, into parameters and groups in any order") {
  std::mt19937 random(1);
  const StateDict state = two_groups();
  const FlatLayout layout = GENERATE(FlatLayout::by_param, FlatLayout::by_section);
  const StateDict back = unflatten(shuffled(flatten(state, adamw(), layout), random), adamw());
  if (layout == FlatLayout::by_param) CHECK(back.groups[0].params == Names{"l.2", "l.10"});
  const Named params = make_params({{"l.2.lr", {2}}, {"l.10", {2}}, {"l.2", {2}}});
  Keyed target = make_keyed<torch::optim::AdamW>(params, torch::optim::AdamWOptions(),
                                                 {{{"l.2.lr"}}, {{"l.10", "l.2"}}});
  target.load_state_dict(back);
  CHECK(frozen(target) == frozen(state));
  Keyed merged = make_keyed<torch::optim::AdamW>(params, torch::optim::AdamWOptions());
  CHECK(error_of([&] { merged.load_state_dict(back); }).code() == Code::wrong_groups);
}

TEST_CASE("unflatten finds a state key that has a dot in it") {
  using schemas::rowwiseadagrad::RowWiseAdagrad;
  const Flat flat = {{"emb.weight.users.momentum1", torch::ones({3})},
                     {"emb.weight.id", 0},
                     {"emb.weight.param_group_id", 0}};
  CHECK(unflatten<RowWiseAdagrad>(flat).state.at("emb.weight").sum.equal(torch::ones({3})));
}

TEST_CASE("one name for two tensors is refused") {
  Named params = small_params();
  params[1].first = params[0].first;
  torch::optim::AdamW optimizer(tensors_of(params));
  CHECK(lines_of(error_of([&] { keyed(optimizer, params); })) ==
        Names{"a.weight: two tensors have this name"});
}

TEST_CASE(
    "flat keys are refused if one is missing, of another optimizer or at odds with its group") {
  Flat flat = flatten(two_groups(), adamw());
  flat.erase("l.2.exp_avg");
  CHECK(lines_of(validate(unflatten(flat, adamw()), adamw(),
                          make_params({{"l.2", {2}}, {"l.10", {2}}, {"l.2.lr", {2}}}))) ==
        Names{"l.2: exp_avg is missing"});
  CHECK_THROWS_AS(unflatten(flatten(two_groups(), adamw()), *find_schema("sgd")), Error);
  CHECK(error_of([] { unflatten(flatten(two_groups(0), adamw()), *find_schema("sgd")); }).code() ==
        Code::wrong_optimizer);
  flat["l.10.lr"] = 0.3;
  CHECK(lines_of(error_of([&] { unflatten(flat, adamw()); })) ==
        Names{"l.10: lr differs from that of l.2, in the same group"});
}

TEST_CASE("unflatten inverts flatten, or flatten refuses") {
  std::mt19937 random(2);
  const Names segments = {
      "a", "lr", "id", "state", "param_groups", "exp_avg", "0", "param_group_id"};
  const auto name = [&] {
    std::string text = segments[random() % segments.size()];
    while (random() % 2 == 0) text += "." + segments[random() % segments.size()];
    return text;
  };
  int inverted = 0;
  for (int round = 0; round < 600; ++round) {
    StateDict state;
    for (std::size_t g = 0; g < 1 + (random() % 3); ++g) {
      ParamGroup group{.options = {{"lr", 0.5 + static_cast<double>(g)},
                                   {"betas", Tuple{0.1, 0.2}},
                                   {"amsgrad", false}}};
      if (random() % 4 == 0) group.options.insert(name(), round);
      for (int i = 0; i < 3; ++i) {
        const std::string param_name = name();
        const Map fields =
            random() % 3 == 0 ? Map() : Map{{"step", round}, {"exp_avg", torch::randn({2})}};
        if (state.params.insert(param_name, {.state = fields})) group.params.push_back(param_name);
      }
      state.groups.push_back(group);
    }
    Flat flat;
    try {
      flat =
          flatten(state, adamw(), round % 2 == 0 ? FlatLayout::by_param : FlatLayout::by_section);
    } catch (const Error&) {
      continue;
    }
    CAPTURE(round, format_tree(state));
    REQUIRE(frozen(unflatten(shuffled(flat, random), adamw())) == frozen(state));
    ++inverted;
  }
  CHECK(inverted > 300);
}

}  // namespace
}  // namespace optstate::test
