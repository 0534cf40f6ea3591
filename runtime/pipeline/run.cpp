#include "pipeline/run.hpp"

#include <algorithm>
#include <iostream>

#include "pipeline/live_optimizer.hpp"
#include "pipeline/whole/implicit.hpp"
#include "pipeline/whole/names.hpp"
#include "pipeline/whole/parts.hpp"
#include "sharding/collective.hpp"

namespace optstate::detail {
namespace {

void require_fitting_rank_options(const Member& member) {
  const LoadOptions own = member.own_options();
  const auto refuse = [&](const char* why) {
    raise({.code = Code::usage, .message = why, .entry = member.name});
  };
  if (member.about.role == Role::optimizer && (own.per || has_rank_policy(own)))
    refuse("is an optimizer, so it takes neither per nor on_other_ranks");
  if ((own.per || std::holds_alternative<Deal>(own.on_other_ranks)) &&
      member.split() != Split::not_at_all)
    refuse(
        "is a module or holds shards, so it takes neither per nor a function for on_other_ranks");
}

// Naming, the implicit entries and the health check all ask, and each answer walks the whole
// module.
std::function<NamedTensors()> asked_once(std::function<NamedTensors()> ask) {
  return [ask = std::move(ask), answer = std::make_shared<std::optional<NamedTensors>>()] {
    if (!*answer) *answer = ask();
    return **answer;
  };
}

}  // namespace

LoadOptions Member::own_options() const {
  LoadOptions options;
  if (adjust) adjust(options);
  return options;
}

Split Member::split() const {
  if (about.schema != nullptr) return split_of(*about.schema);
  if (about.role == Role::module || is_implicit) return Split::by_tensor;
  if (about.role != Role::state || about.is_opaque) return Split::not_at_all;
  const LoadOptions own = own_options();
  const bool belongs_to_a_rank = about.shards.empty() && (own.per || has_rank_policy(own));
  return belongs_to_a_rank ? Split::not_at_all : Split::by_leaf;
}

bool is_among(const std::string& name, const std::vector<std::string>& wholes) {
  return std::ranges::any_of(wholes, [&](const std::string& whole) {
    return name == whole || name.starts_with(whole + ".") || name.starts_with(whole + "/");
  });
}

bool Member::answers_to(const std::string& kind) const {
  return std::ranges::count(about.former_kinds, kind) > 0;
}

void Run::skip(const std::vector<std::string>& names) {
  skipped_ = names;
  for (Member& member : members) member.loads = member.loads && !is_among(member.name, names);
}

void Run::restart() {
  if (std::exchange(has_begun_, false)) members = given_;
}

void Run::describe_members() {
  for (Member& member : members) {
    if (is_checkpoint && is_implicit_entry(member.name))
      fail(Code::usage, "the name ", member.name, " is reserved");
    member.about = member.loads ? member.participant->describe() : member.participant->glance();
    member.about.parameters = asked_once(std::move(member.about.parameters));
    pass_on_warnings(member);
    if (member.loads) require_fitting_rank_options(member);
  }
  std::vector<Member> modules;
  std::ranges::copy_if(members, std::back_inserter(modules),
                       [](const Member& member) { return member.about.role == Role::module; });
  modules = with_parts_joined(std::move(modules), {});
  for (Member& member : members) {
    if (!member.about.to_name.empty())
      member.about = member.participant->take_names(names_from_modules(member, modules));
  }
}

void Run::join_parts(const Ranks* ranks) {
  if (std::ranges::none_of(members, &Member::is_part)) return;
  // A stage may lack one of the classes, and its entries must still be named as the others' are.
  std::vector<std::string> kinds = kinds_of_parts(members);
  if (!kinds.empty()) kinds = gathered(ranks, "list of optimizers", std::move(kinds));
  members = with_parts_joined(std::move(members), kinds);
  skip(std::vector(skipped_));
  check_together(ranks, [&] { require_joinable(members); });
}

const Ranks* Run::begin(const Ranks* given) {
  if (std::exchange(has_begun_, true)) return given;
  given_ = members;
  try {
    describe_members();
  } catch (const std::exception&) {
    for (Member& member : members) member.about = member.participant->glance();
    check_together(front_end.default_ranks ? ranks_for(given) : given, [] { throw; });
  }
  const Ranks* const ranks = ranks_for(given);
  join_parts(ranks);
  if (ranks == nullptr) warn_of_shared_state();
  if (is_whole) std::ranges::move(implicit_members(*this, implicit_), std::back_inserter(members));
  const auto has_shards = [](const Member& member) { return !member.about.shards.empty(); };
  // Without ranks, as for a framework's record of one process, each shard stands for itself.
  if (ranks == nullptr || std::ranges::none_of(members, has_shards)) return ranks;
  ranks_ = std::make_shared<Ranks>(*ranks);
  check_together(ranks_.get(), [&] {
    for (const Member& member : members) {
      for (const auto& [key, part] : member.about.shards) ranks_->declare(part.local, part.shard);
    }
  });
  return ranks_.get();
}

const Ranks* Run::ranks_for(const Ranks* given) {
  const auto is_partial = [](const Member& member) {
    return member.about.is_partial ||
           (member.loads && member.own_options().per.value_or(MeshRank()).size > 1);
  };
  if (given != nullptr || std::ranges::none_of(members, is_partial)) return given;
  if (!front_end.default_ranks)
    fail(Code::usage, "for DTensors, ZeRO or an entry with per, ",
         front_end.language == Language::cpp ? "pass ranks, or " : "",
         "create the directory with ranks");
  ranks_ = std::make_shared<Ranks>(front_end.default_ranks());
  return ranks_.get();
}

void Run::warn_of_shared_state() const {
  const auto has_replicas = [](const Member& member) { return member.about.has_replicas; };
  const auto own = std::ranges::find_if(
      members, [](const Member& member) { return member.loads && member.about.is_per_process; });
  if (own != members.end() && std::ranges::any_of(members, has_replicas))
    warn({}, "each rank has its own " + own->name +
                 ", and one file holds only one of them; pass the option ranks");
}

bool Run::is_scheduled(const Member& optimizer) const {
  return optimizer.about.is_scheduled || std::ranges::any_of(members, [&](const Member& other) {
           return other.loads &&
                  std::ranges::count(other.about.drives, optimizer.about.identity) > 0;
         });
}

bool Run::has_modules() const {
  return std::ranges::any_of(members,
                             [](const Member& each) { return each.about.role == Role::module; });
}

Mesh Run::mesh() const {
  Mesh all;
  for (const Member& member : members) add_dims(all, member.about.mesh);
  return all;
}

bool Run::has_own_state() const {
  return std::ranges::any_of(members, [](const Member& each) {
    return each.about.role == Role::state || each.about.role == Role::generator ||
           each.about.role == Role::implied;
  });
}

void Run::keeping_generators(const Member& member, const std::function<void()>& step) const {
  if (member.about.role != Role::state || !front_end.remember_generators) return step();
  const std::function<void()> put_back = front_end.remember_generators();
  try {
    step();
  } catch (...) {
    put_back();
    throw;
  }
  put_back();
}

void Run::warn(const Member& member, const std::string& message) const {
  const std::string text =
      escaped(member.name.empty() || member.is_implicit ? message : member.name + ": " + message);
  if (front_end.warn) return front_end.warn(text);
  std::cerr << "optstate: " + text + "\n";
}

void Run::pass_on_warnings(const Member& member) const {
  for (const Member& part : member.each()) {
    for (const std::string& warning : part.participant->take_remarks().warnings)
      warn(member, warning);
  }
}

}  // namespace optstate::detail
