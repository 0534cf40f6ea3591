#include <random>

#include "schema/carry.hpp"
#include "schema/initial.hpp"
#include "schema/wire.hpp"
#include "state/walk.hpp"
#include "support/support.hpp"

namespace optstate::test {
namespace {

Map initial_state(const Schema& schema, const Map& options, const at::Tensor& param) {
  detail::Findings findings;
  detail::Validator validator(schema, {}, &options, {}, findings);
  validator.add_group(options);
  const detail::TableRules& table = detail::rules_of(schema).state;
  detail::Record record = table.blank();
  detail::complete(table, record, {&validator.cases.of(0, detail::info_of(param), nullptr)}, param,
                   /*is_new=*/true);
  return detail::to_wire(table, record);
}

// Row by row: a tensor follows if a fresh optimizer's would have another shape.
void check_against_plain_model(const Value& found, const Value& old, const Value& fresh,
                               const std::vector<std::int64_t>& sources) {
  if (const auto* entries = old.get_if<Map>()) {
    for (const auto& [key, item] : *entries)
      check_against_plain_model(found.as<Map>().at(key), item, fresh.as<Map>().at(key), sources);
    return;
  }
  Value expected = old;
  if (old.is<at::Tensor>() && old.as<at::Tensor>().sizes() != fresh.as<at::Tensor>().sizes()) {
    const auto& before = old.as<at::Tensor>();
    const at::Tensor rows = fresh.as<at::Tensor>().clone();
    const auto dim =
        std::ranges::mismatch(before.sizes(), rows.sizes()).in1 - before.sizes().begin();
    for (std::int64_t row = 0; row < std::ssize(sources); ++row) {
      if (sources[row] >= 0) rows.select(dim, row).copy_(before.select(dim, sources[row]));
    }
    expected = rows;
  }
  CHECK(found == expected);
}

TEST_CASE("replace moves each shipped schema's state as a plain model does", "[soak]") {
  std::mt19937 random(20);
  for (const std::string& kind : schema_kinds()) {
    if (kind == "soap" || kind == "kron" || kind == "sm3") continue;  // They keep lists of factors.
    for (int round = 0; round < rounds(12); ++round) {
      CAPTURE(kind, round);
      std::vector<std::int64_t> shape(
          kind == "muon" || kind == "rowwiseadagrad" ? 2 : 1 + (random() % 3));
      for (std::int64_t& size : shape) size = 2 + static_cast<std::int64_t>(random() % 3);
      const auto dim = static_cast<std::int64_t>(random() % shape.size());
      const at::Tensor old = torch::randn(shape);
      std::vector<std::int64_t> sources(round % 3 == 0 ? round % 2 : 5 + (random() % 3));
      for (std::int64_t& source : sources)
        source = static_cast<std::int64_t>(random() % (shape[dim] + 1)) - 1;
      shape[dim] = std::ssize(sources);
      const at::Tensor next = torch::randn(shape);
      const Map options{{"lr", 0.25},
                        {"momentum", 0.5},
                        {"amsgrad", true},
                        {"centered", true},
                        {"name", "embed"},
                        {"use_muon", true},
                        {"initial_accumulator_value", 0.75}};
      const Schema& schema = schema_of(kind);
      const auto gathered = [&](const Map& state) {
        return detail::gathered_state(state, schema, {}, options, "w", old, next,
                                      torch::tensor(sources, at::kLong), dim);
      };
      if (kind == "lbfgs") {
        CHECK_THAT(error_of([&] { gathered({}); }).what(),
                   ContainsSubstring("runs across all parameters"));
        continue;
      }
      Map state = initial_state(schema, options, old);
      detail::replace_tensors(
          state, [](const Value& tensor) { return torch::rand_like(tensor.as<at::Tensor>()); });
      check_against_plain_model(gathered(state), state, initial_state(schema, options, next),
                                sources);
    }
  }
}

TEST_CASE("blockwise state cannot follow, even where the size stays") {
  const at::Tensor param = torch::zeros({64, 128});
  const Schema& schema = schema_of("adam8bit");
  const Error error = error_of([&] {
    detail::gathered_state(initial_state(schema, {}, param), schema, {}, {}, "w", param, param,
                           torch::arange(64).flip(0), 0);
  });
  CHECK(error.problems().size() == 2);
  CHECK_THAT(error.what(),
             ContainsSubstring(
                 "cannot follow its parameter: its shape, [ceil(param.numel / block_size)]"));
}

TEST_CASE("a replaced parameter keeps its name and place, and bad sources change nothing") {
  Trainer trainer(small_params(), 2);
  const Value before = frozen(trainer.handle);
  const at::Tensor moment = trainer.state("b.weight", "exp_avg");
  const at::Tensor next = torch::ones({3, 3}).requires_grad_();
  for (const at::Tensor& sources : {torch::tensor({0, 1, 4}), torch::tensor({0, -2, 1}),
                                    torch::tensor({0, 1}), torch::ones({3}, at::kBool)}) {
    error_of([&] { trainer.handle.replace("b.weight", next, sources); });
    CHECK(frozen(trainer.handle) == before);
  }
  trainer.handle.replace("b.weight", next, torch::tensor({3, -1, 3}));
  CHECK(trainer.optimizer.param_groups()[0].params()[1].is_same(next));
  CHECK(trainer.state("b.weight", "exp_avg")
            .equal(torch::stack({moment[3], torch::zeros({3}), moment[3]})));
  CHECK(trainer.handle.state_dict().params.at("b.weight").state.at("step") == 2);
  CHECK(trainer.optimizer.state().size() == 4);
}

TEST_CASE("a handle follows a model that gained, lost, renamed and replaced parameters") {
  Trainer trainer(small_params(), 1);
  int saves = 0;
  trainer.handle.add_hooks({.before_save = [&] { ++saves; }});
  trainer.handle.extra_options(0)["initial_lr"] = 0.5;
  const at::Tensor moment = trainer.state("a.weight", "exp_avg");
  Named now = make_params({{"b.weight", {9}}, {"adapter", {2}}, {"frozen", {2}}});
  now[2].second.requires_grad_(false);
  now.insert(now.end(), {{"first", param(trainer.params, "a.weight")}, trainer.params[3]});
  trainer.handle.rekey(now);
  const StateDict state = trainer.handle.state_dict();
  CHECK(state.groups[0].params == Names{"first", "b.weight", "scale", "adapter"});
  CHECK(state.groups[0].options.at("initial_lr") == 0.5);
  CHECK(state.params.at("first").state.at("exp_avg").as<at::Tensor>().is_same(moment));
  CHECK(state.params.at("b.weight").state.empty());
  CHECK(saves == 2);
  train(trainer.optimizer, now, 1, 2);
  CHECK(trainer.handle.state_dict().params.at("adapter").state.at("step") == 1);
}

TEST_CASE("patterns rename at any depth, and the longest rule wins") {
  const Renames rules = {Rename::pattern("h.*.attn", "blocks.*.attention"),
                         Rename::prefix("h.0.attn", "first"),
                         Rename::pattern("**.q", "**.q.base_layer"), Rename::prefix("h", "layers")};
  Map names;
  for (const char* name :
       {"h.0.attn.w", "h.12.attn.w", "h.1.attn2.w", "q.w", "a.b.c.q.w", "h.1.attn.q.w"})
    names.insert(name, {});
  Names found;
  for (const auto& entry : rename(names, rules)) found.push_back(entry.first.name());
  CHECK(found == Names{"first.w", "blocks.12.attention.w", "layers.1.attn2.w", "q.base_layer.w",
                       "a.b.c.q.base_layer.w", "h.1.attn.q.base_layer.w"});
  for (const char* bad : {"h.*.*", "h*", "h.**"})
    CHECK(error_of([&] { rename(names, {Rename::pattern(bad, "h.*")}); }).code() == Code::usage);
}

}  // namespace
}  // namespace optstate::test
