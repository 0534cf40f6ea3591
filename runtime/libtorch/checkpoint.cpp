#include "optstate/checkpoint.hpp"

#include <algorithm>

#include "libtorch/global_generators.hpp"
#include "libtorch/keyed_optimizer.hpp"
#include "pipeline/load/entry_options.hpp"
#include "pipeline/save/kept_plan.hpp"

namespace optstate {
namespace {

using detail::Member;

std::vector<Member> members_now(const std::string& name, const detail::MemberSource& source) {
  std::vector<Member> members;
  Problems problems;
  detail::collect_problems(name, problems, [&] { members = source(); });
  if (!problems.empty()) throw Error("cannot use the checkpoint", std::move(problems));
  return members;
}

}  // namespace

Checkpoint::Checkpoint(Checkpoint* temporary)
    : global_generators(temporary->global_generators),
      sources_(std::exchange(temporary->sources_, {})),
      options_(std::exchange(temporary->options_, {})),
      run_id_(temporary->run_id_),
      kept_plan_(std::move(temporary->kept_plan_)) {}

detail::Run Checkpoint::run() const {
  std::vector<Member> all;
  for (const auto& entry : sources_) {
    for (Member& member : members_now(entry.first, entry.second)) {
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
  run.kept_plan = kept_plan_;
  run.front_end.run_id = *run_id_;
  run.front_end.set_run_id = [id = run_id_](const std::string& text) { *id = text; };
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
  if (!kept_plan_) kept_plan_ = std::make_shared<detail::KeptPlan>();
}

SaveReport Checkpoint::save(const std::filesystem::path& path, const SaveOptions& options) const {
  return detail::save_file(path, run(), options);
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
  const std::vector<Member> chosen = members_now(name, *source);
  detail::Run all = run();
  all.is_whole = false;
  for (Member& member : all.members)
    member.loads = std::ranges::count(chosen, member.name, &Member::name) > 0;
  return detail::load_file(path, all, detail::Selection::some_entries, options);
}

}  // namespace optstate
