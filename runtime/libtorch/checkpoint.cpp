#include "optstate/checkpoint.hpp"

#include <algorithm>

#include "libtorch/global_generators.hpp"
#include "libtorch/keyed_optimizer.hpp"
#include "libtorch/script_module.hpp"
#include "pipeline/entries/module.hpp"
#include "pipeline/load/entry_options.hpp"

namespace optstate {
namespace {

using detail::Member;

class ValueParticipant final : public detail::Participant {
 public:
  ValueParticipant(std::function<Value()> capture,
                   std::function<void(const Value&, detail::Stage&)> stage, bool is_generator)
      : capture_(std::move(capture)), stage_(std::move(stage)), is_generator_(is_generator) {}

  detail::Description describe() override {
    return {.role = is_generator_ ? detail::Role::generator : detail::Role::state,
            .is_per_process = is_generator_};
  }
  detail::Entry capture(const SaveOptions& /*options*/) override { return capture_(); }

  void plan(detail::Entry& saved, detail::Load& load) override {
    detail::Stage root(load, load.commits);
    stage_(std::get<Value>(saved), root);
    load.report.loaded.push_back(load.labelled(""));
  }

 private:
  std::function<Value()> capture_;
  std::function<void(const Value&, detail::Stage&)> stage_;
  bool is_generator_;
};

detail::MemberSource owning(const std::string& name,
                            std::shared_ptr<detail::Participant> participant) {
  return
      [name, owned = std::move(participant)] { return std::vector<Member>{{name, owned.get()}}; };
}

}  // namespace

detail::Run Checkpoint::run() const {
  std::vector<Member> all;
  for (const auto& entry : sources_) {
    for (Member& member : entry.second()) {
      if (!member.is_part && std::ranges::count(all, member.name, &Member::name) > 0) {
        detail::fail(Code::usage, "two entries of the checkpoint are named ", member.name);
      }
      member.adjust = std::bind_front(detail::apply_entry_options, options_.at(entry.first));
      all.push_back(std::move(member));
    }
  }
  detail::Run run(all, detail::libtorch_front_end(all));
  run.is_checkpoint = run.is_whole = true;
  run.has_global_generators = global_generators;
  if (run_id_) {
    run.front_end.run_id = *run_id_;
    run.front_end.set_run_id = [id = run_id_](const std::string& text) { *id = text; };
  }
  return run;
}

void Checkpoint::set_options(const std::string& name, const LoadOptions& options) {
  detail::naming_action("cannot add '" + name + "'",
                        [&] { detail::require_entry_options(options); });
  if (!sources_.contains(name)) options_[name] = options;
}

void Checkpoint::add_source(const std::string& name, detail::MemberSource source) {
  if (name.empty() || !sources_.insert(name, std::move(source))) {
    throw Error("cannot add '" + name + "'",
                {{.code = Code::usage, .message = "each entry needs a name of its own"}});
  }
}

void Checkpoint::add_optimizer(const std::string& name, torch::optim::Optimizer& optimizer) {
  const auto handle = std::make_shared<Keyed>(keyed(optimizer, {}));
  detail::KeyedOptimizer& implementation = detail::Access::implementation(*handle);
  implementation.leave_names_to_modules();
  implementation.watch_steps();
  add_source(name, owning(name, {handle, &implementation}));
}

void Checkpoint::add_optimizer(const std::string& name, Keyed& optimizer) {
  detail::Access::implementation(optimizer).watch_steps();
  add_source(name, [name, &optimizer] {
    return std::vector<Member>{{name, &detail::Access::implementation(optimizer)}};
  });
}

void Checkpoint::add_optimizer(const std::string& name, Combined& optimizers) {
  for (const auto& part : optimizers.parts())
    detail::Access::implementation(part.second).watch_steps();
  add_source(name, [name, &optimizers] { return detail::members_of(optimizers, name); });
}

void Checkpoint::add_module(const std::string& name, std::function<NamedTensors()> parameters,
                            std::function<NamedTensors()> buffers) {
  add_source(name, owning(name, std::make_shared<detail::ModuleParticipant>(std::move(parameters),
                                                                            std::move(buffers))));
}

void Checkpoint::add_script_module(const std::string& name, torch::jit::Module& module) {
  add_source(name, owning(name, detail::script_participant(module)));
}

void Checkpoint::add_value(const std::string& name, std::function<Value()> capture,
                           std::function<void(const Value&, detail::Stage&)> stage,
                           bool is_generator) {
  add_source(name, owning(name, std::make_shared<ValueParticipant>(
                                    std::move(capture), std::move(stage), is_generator)));
}

void Checkpoint::save(const std::filesystem::path& path, const SaveOptions& options) const {
  detail::save_file(path, run(), options);
}

SaveHandle Checkpoint::save_async(const std::filesystem::path& path,
                                  const SaveOptions& options) const {
  return detail::save_file_async(path, run(), options);
}

LoadReport Checkpoint::load(const std::filesystem::path& path, const LoadOptions& options) {
  return detail::load_file(path, run(), detail::Selection::all_entries, options);
}

LoadReport Checkpoint::load_entry(const std::filesystem::path& path, const std::string& name,
                                  const LoadOptions& options) {
  const detail::MemberSource* const source = sources_.find(name);
  if (source == nullptr) {
    throw Error("cannot load " + path.string(),
                {{.code = Code::usage, .message = "the checkpoint has no entry " + name}});
  }
  const std::vector<Member> chosen = (*source)();
  detail::Run all = run();
  all.is_whole = false;
  for (Member& member : all.members)
    member.loads = std::ranges::count(chosen, member.name, &Member::name) > 0;
  return detail::load_file(path, all, detail::Selection::some_entries, options);
}

}  // namespace optstate
