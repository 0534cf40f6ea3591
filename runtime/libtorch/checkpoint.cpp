#include "optstate/checkpoint.hpp"

#include <algorithm>

#include "libtorch/keyed_optimizer.hpp"
#include "libtorch/script_module.hpp"
#include "pipeline/entries/module.hpp"

namespace optstate {
namespace {

using detail::Member;

class ValueParticipant final : public detail::Participant {
 public:
  ValueParticipant(std::function<Value()> capture,
                   std::function<void(const Value&, detail::Stage&)> stage)
      : capture_(std::move(capture)), stage_(std::move(stage)) {}

  detail::Description describe() override { return {}; }
  detail::Entry capture(const SaveOptions& /*options*/) override { return capture_(); }

  void plan(detail::Entry& saved, detail::Load& load) override {
    detail::Stage root(load, load.commits);
    stage_(std::get<Value>(saved), root);
    load.report.loaded.push_back(load.labelled(""));
  }

 private:
  std::function<Value()> capture_;
  std::function<void(const Value&, detail::Stage&)> stage_;
};

detail::MemberSource owning(const std::string& name,
                            std::shared_ptr<detail::Participant> participant) {
  return
      [name, owned = std::move(participant)] { return std::vector<Member>{{name, owned.get()}}; };
}

}  // namespace

std::vector<Member> Checkpoint::members() const {
  std::vector<Member> all;
  for (const auto& entry : sources_) {
    for (Member& member : entry.second()) {
      if (std::ranges::count(all, member.name, &Member::name) > 0) {
        detail::fail(Code::usage, "two entries of the checkpoint are named ", member.name);
      }
      all.push_back(std::move(member));
    }
  }
  return all;
}

void Checkpoint::add_source(const std::string& name, detail::MemberSource source) {
  if (name.empty() || !sources_.insert(name, std::move(source))) {
    throw Error("cannot add '" + name + "'",
                {{.code = Code::usage, .message = "each entry needs a name of its own"}});
  }
}

void Checkpoint::add_optimizer(const std::string& name, Keyed& optimizer) {
  add_source(name, [name, &optimizer] {
    return std::vector<Member>{{name, &detail::Access::implementation(optimizer)}};
  });
}

void Checkpoint::add_optimizer(const std::string& name, Combined& optimizers) {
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
                           std::function<void(const Value&, detail::Stage&)> stage) {
  add_source(
      name, owning(name, std::make_shared<ValueParticipant>(std::move(capture), std::move(stage))));
}

void Checkpoint::save(const std::filesystem::path& path, const SaveOptions& options) const {
  detail::save_file(path, members(), options);
}

SaveHandle Checkpoint::save_async(const std::filesystem::path& path,
                                  const SaveOptions& options) const {
  return detail::save_file_async(path, members(), options);
}

LoadReport Checkpoint::load(const std::filesystem::path& path, const LoadOptions& options) {
  return detail::load_file(path, members(), detail::Selection::all_entries, options);
}

LoadReport Checkpoint::load_entry(const std::filesystem::path& path, const std::string& name,
                                  const LoadOptions& options) {
  const detail::MemberSource* const source = sources_.find(name);
  if (source == nullptr) {
    throw Error("cannot load " + path.string(),
                {{.code = Code::usage, .message = "the checkpoint has no entry " + name}});
  }
  const std::vector<Member> chosen = (*source)();
  std::vector<Member> all = members();
  for (Member& member : all)
    member.loads = std::ranges::count(chosen, member.name, &Member::name) > 0;
  return detail::load_file(path, all, detail::Selection::some_entries, options);
}

}  // namespace optstate
