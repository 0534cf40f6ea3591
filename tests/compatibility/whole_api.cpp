// Uses every public function, class and option of release 0.1. It must always build and pass as it
// stands: add to it, and change nothing.
#include <ATen/CPUGeneratorImpl.h>
#include <torch/torch.h>

#include <iostream>
#include <optstate/optstate.hpp>
#include <optstate/schemas/adamw.hpp>
#include <random>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "factored.hpp"

#define EXPECT(...) TORCH_CHECK((__VA_ARGS__), #__VA_ARGS__)

namespace api {

namespace os = optstate;
using demo::factored::Factored;
using os::schemas::adamw::AdamW;

struct Sampler {
  int position = 0;
};

struct Progress {
  std::int64_t step = 0;
  std::mt19937 shuffler;
  Sampler sampler;
};

struct Constant : torch::optim::LRScheduler {
  using LRScheduler::LRScheduler;
  std::vector<double> get_lrs() override { return get_current_lrs(); }
};

}  // namespace api

template <>
struct optstate::Saver<api::Sampler> {
  static int save(const api::Sampler& sampler) { return sampler.position; }
  static auto load(api::Sampler& sampler, int saved) {
    return [&sampler, saved] { sampler.position = saved; };
  }
};
template <>
struct optstate::Saver<api::Constant> : optstate::StepCountSaver {};

namespace api {
namespace {

struct Mine : os::Optimizer<Factored> {
  using Optimizer::Optimizer;
  using Optimizer::state_of;
  void update(const at::Tensor& param, const Group& group, State& state) override {
    param.sub_(state.exp_avg.add_(param.grad()), group.lr / static_cast<double>(++state.step));
  }
};

struct OwnOptions : torch::optim::OptimizerCloneableOptions<OwnOptions> {
  double rate = 0.1;
  std::tuple<double, double> betas{0.9, 0.99};
  double eps = 1e-8;
  double weight_decay = 0;
  bool amsgrad = false;
};

struct OwnState : torch::optim::OptimizerCloneableParamState<OwnState> {
  std::int64_t step = 0;
  at::Tensor first;
  at::Tensor exp_avg_sq;
  at::Tensor max_exp_avg_sq;
};

struct Own : torch::optim::Optimizer {
  explicit Own(std::vector<at::Tensor> params)
      : Optimizer(std::move(params), std::make_unique<OwnOptions>()) {}
  at::Tensor step(LossClosure /*closure*/) override { return {}; }
};

void train(torch::nn::Linear& model, os::Keyed& optimizer) {
  optimizer.zero_grad();
  model(torch::ones({3})).sum().backward();
  optimizer.step();
}

void use_values() {
  os::Value tree =
      os::Map{{"list", os::List{1, 2.5, true, os::None(), "text", os::Bytes{"b"}}},
              {0, os::Tuple{torch::ones({2})}},
              {"object", os::Object{"m", "n", os::Object::Form::call, {}, {}, {}, {}}}};
  os::set(tree, {"new", os::Step(0, os::Step::Into::tuple)}, 5);
  EXPECT(os::get(tree, {"new", 0})->as<std::int64_t>() == 5 && tree.is<os::Map>() &&
         !tree.get_if<os::List>());
  int leaves = 0;
  os::traverse(tree, [&](const os::Path&, const os::Value&) { ++leaves; },
               {.keep_plain_maps_whole = true, .stop = {}});
  EXPECT(leaves == 4 && os::map_tensors(tree, [](const at::Tensor& t) { return t * 2; }) != tree);
  EXPECT(!os::format_tree(tree).empty() && os::to_string(os::Path{"a", 1}) == "a[1]");
  EXPECT(os::Key("a").is_name() && os::Key("a").name() == "a" && os::Key(1).index() == 1 &&
         os::to_string(os::Key(1)) == "1");
  EXPECT(c10::str(os::Value(1)) == os::to_string(os::Value(1)) && !tree.as<os::Map>().subclass);

  os::Dict<int> dict{{"a", 1}};
  dict.reserve(2);
  dict["b"] = 2;
  EXPECT(!dict.insert("a", 3) && dict.position("b") == 1 && *dict.find("a") == dict.at("a"));
  EXPECT(dict.erase("a") && !dict.contains("a") && dict.size() == 1 && !dict.empty() &&
         dict.begin() != dict.end());
  const os::Renames rules = {os::Rename::drop("module"), os::Rename::prefix("a", "b")};
  EXPECT(os::rename(os::Map{{"module.a.w", 1}}, rules).contains("b.w"));
  EXPECT(rules[0].is_drop() && rules[1].from() == "a" && rules[1].to() == "b");
}

void use_one_optimizer() {
  torch::nn::Linear model(3, 2);
  torch::optim::AdamW adamw(model->parameters(), 1e-3);
  os::Keyed optimizer = os::keyed(adamw, model->named_parameters());
  int hooks = 0;
  optimizer.add_hooks({.before_save = [&] { hooks |= 1; },
                       .after_save = [&](os::StateDict&) { hooks |= 2; },
                       .before_load = [&](os::StateDict&) { hooks |= 4; },
                       .after_load = [&](const os::LoadReport&) { hooks |= 8; }});
  optimizer.extra_options(0)["initial_lr"] = 0.1;
  train(model, optimizer);
  const os::Progress progress = [](std::uint64_t done, std::uint64_t total) {
    return done <= total;
  };
  os::save("one.optstate", optimizer,
           {.groups = true, .max_threads = 1, .progress = progress, .ranks = nullptr});
  os::SaveHandle pending = os::save_async("one.pt", optimizer);
  pending.wait();
  pending.cancel();
  os::release_snapshot_memory();
  for (const os::LoadMode mode :
       {os::LoadMode::automatic, os::LoadMode::direct, os::LoadMode::map, os::LoadMode::in_place}) {
    const os::LoadReport report = os::load("one.optstate", optimizer,
                                           {.mode = mode,
                                            .verify_payload = true,
                                            .dry_run = false,
                                            .allow_missing = false,
                                            .allow_unexpected = false,
                                            .allow_regrouping = false,
                                            .allow_casts = false,
                                            .allow_first_rank_values = false,
                                            .require_same_fields = true,
                                            .policies = {{"lr", os::OptionPolicy::keep_live},
                                                         {"eps", os::OptionPolicy::require_equal}},
                                            .default_policy = os::OptionPolicy::take_saved,
                                            .renames = {},
                                            .key = "",
                                            .names = {},
                                            .by_position = false,
                                            .max_threads = 0,
                                            .progress = progress,
                                            .ranks = nullptr});
    EXPECT(report.loaded.size() == 2 && report.missing.empty() && report.unexpected.empty() &&
           report.renamed.empty());
    EXPECT(report.changed.empty() && report.notes.empty() && report.payload_verified &&
           !report.dry_run);
    EXPECT(report.bytes_mapped + report.bytes_copied > 0 &&
           c10::str(report) == os::to_string(report));
  }
  EXPECT(pending.done() && hooks == 15 && &optimizer.optimizer() == &adamw);

  const os::StateDict state = optimizer.state_dict();
  const os::ParamState& weight = state.params.at("weight");
  EXPECT(state.kind == "adamw" && state.version == 1 && state.global.empty() &&
         state.has_membership && state.has_names);
  EXPECT(weight.aliases.empty() && weight.shape->size() == 2 && weight.dtype == at::kFloat &&
         weight.state.contains("step"));
  EXPECT(os::validate(state, optimizer.schema(), model->named_parameters()).empty() &&
         !os::format_tree(state).empty());
  const os::Flat flat = os::flatten(state, optimizer.schema(), os::FlatLayout::by_section);
  EXPECT(optimizer.load_state_dict(os::unflatten(flat, optimizer.schema())).loaded.size() == 2);
  try {
    optimizer.load_state_dict(os::rename(state, {os::Rename::prefix("", "net")}));
    EXPECT(false);
  } catch (const os::Error& error) {
    const auto& [code, path, message, expected, found, entry] = error.problems().front();
    EXPECT(code == error.code() && code == os::Code::missing && !error.hint().empty() &&
           !os::to_string(error.problems()[0]).empty());
  }
  using enum os::Code;
  EXPECT(
      std::set{io,          bad_format, damaged,     limit,        wrong_optimizer, wrong_version,
               missing,     unexpected, ambiguous,   wrong_groups, wrong_type,      wrong_shape,
               wrong_dtype, bad_value,  unsupported, usage,        cancelled,       partly_loaded,
               timeout,     busy}
          .size() == 20);

  EXPECT(
      os::keyed(adamw, model->named_parameters(), *os::find_schema("adamw")).schema().version() ==
      1);
  Own own(model->parameters());
  const os::Binding binding = os::bind<AdamW, Own, OwnOptions, OwnState>(
      os::bind_option<"lr">(&OwnOptions::rate), os::bind_state<"exp_avg">(&OwnState::first),
      os::require_option<"maximize">("not maximize"),
      os::require_option<"decoupled_weight_decay">("decoupled_weight_decay"));
  os::Keyed bound = os::keyed(own, model->named_parameters(), binding);
  EXPECT(os::load("one.pt", bound).loaded.size() == 2);
  static_assert(requires { os::bind_global<"total">(&OwnOptions::rate); });
}

void use_a_schema() {
  torch::nn::Linear model(3, 2);
  Mine mine({model->weight}, {.lr = 0.1});
  mine.add_param_group({model->bias}, {.lr = 0.2});
  os::Keyed optimizer = os::keyed(mine, model->named_parameters());
  optimizer.init_state();
  train(model, optimizer);
  EXPECT(mine.options(1).lr == 0.2 && mine.state_of(model->bias, 1).step == 1);
  static_assert(std::same_as<decltype(mine.global()), Mine::Global&>);
  const os::Snapshot<Factored> typed = os::snapshot<Factored>(optimizer);
  const auto back = os::unflatten<Factored>(os::flatten(typed, os::FlatLayout::by_param));
  EXPECT(os::validate(back, model->named_parameters()).empty() &&
         back.state.at("bias").variance.defined());
  EXPECT(os::snapshot<Factored>(os::state_dict(back)).groups[1].options.lr == 0.2 &&
         back.groups[0].extra.empty());
  os::register_schema(os::schema_of<Factored>());
  EXPECT(os::find_schema("factored")->kind() == "factored" &&
         std::ranges::count(os::schema_kinds(), "factored") == 1);
}

void use_a_whole_run() {
  torch::nn::Linear model(3, 2);
  const os::NamedTensors first = {{"weight", model->weight}};
  os::Combined optimizers;
  optimizers.add("matrices",
                 os::make_keyed<torch::optim::AdamW>(first, torch::optim::AdamWOptions()));
  optimizers.add("rest", os::make_keyed<torch::optim::SGD>({}, torch::optim::SGDOptions(0.1),
                                                           {os::ParamGroup()}));
  optimizers.at("rest").add_param_group({.params = {"bias"}, .options = {{"momentum", 0.9}}},
                                        {{"bias", model->bias}});
  optimizers.zero_grad();
  optimizers.step([&] {
    const at::Tensor loss = model(torch::ones({3})).sum();
    loss.backward();
    return loss;
  });
  os::save("both.optstate", optimizers);
  os::save_async("both.optstate", optimizers).wait();
  EXPECT(os::load("both.optstate", optimizers).loaded.size() == optimizers.parts().size());
  EXPECT(optimizers.load_state_dict(optimizers.state_dict()).loaded.size() == 2);

  torch::optim::Optimizer& inner = optimizers.at("matrices").optimizer();
  torch::optim::StepLR steps(inner, 2);
  Constant constant(inner);
  using Plateau = os::ReduceLROnPlateauScheduler;
  Plateau plateau(inner, Plateau::max, 0.5F, 1, 1e-3, Plateau::abs, 0, {}, 1e-8, false);
  plateau.step(1);
  at::Generator generator = at::detail::createCPUGenerator(1);
  Progress progress{.step = 4, .shuffler = std::mt19937(1), .sampler = {7}};
  os::Checkpoint checkpoint;
  checkpoint.add("model", *model).add("optimizer", optimizers).add("progress", progress);
  checkpoint.add("steps", steps)
      .add("constant", constant)
      .add("plateau", plateau)
      .add("generator", generator);
  checkpoint.save("run.optstate");
  checkpoint.save_async("run.safetensors").wait();
  progress = {};
  checkpoint.load_entry("run.optstate", "progress");
  EXPECT(progress.sampler.position == 7 && checkpoint.load("run.safetensors").payload_verified);

  os::Ranks ranks(c10::make_intrusive<c10d::HashStore>(), 0, 1, os::Ranks::kDefaultTimeout);
  ranks.declare(model->weight, os::Shard{.shape = {2, 3}, .offsets = {0, 0}, .name = "w"});
  EXPECT(ranks.rank() == 0 && ranks.size() == os::Ranks::from_environment().size());
  EXPECT(os::format_tree(optimizers.at("matrices"), ranks).find("w[0:2, 0:3]") !=
         std::string::npos);
  os::CheckpointDirectory directory(
      "runs",
      os::DirectoryOptions{.keep_last = 1, .keep_every = 0, .read_only = false, .ranks = &ranks});
  directory.save(1, checkpoint);
  directory.save_async(2, checkpoint);
  directory.wait();
  const os::Resumed resumed = directory.resume(checkpoint);
  EXPECT(resumed.step == directory.steps().at(0) && resumed.skipped.empty() &&
         resumed.report.payload_verified);
  EXPECT(std::filesystem::is_directory(directory.path_of(2)));
}

}  // namespace
}  // namespace api

int main() {
  try {
    api::use_values();
    api::use_one_optimizer();
    api::use_a_schema();
    api::use_a_whole_run();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
