#include "pipeline/run.hpp"

#include <algorithm>
#include <iostream>

#include "pipeline/live_optimizer.hpp"
#include "pipeline/whole/implicit.hpp"
#include "pipeline/whole/names.hpp"
#include "sharding/collective.hpp"

namespace optstate::detail {

Split Member::split() const {
  if (about.schema != nullptr) return split_of(*about.schema);
  return about.role == Role::module || is_implicit ? Split::by_tensor : Split::not_at_all;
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
  for (Member& member : members) member.loads = member.loads && !is_among(member.name, names);
}

void Run::restart() {
  has_begun_ = false;
  std::erase_if(members, std::mem_fn(&Member::is_implicit));
}

void Run::describe_members() {
  for (Member& member : members) {
    if (is_checkpoint && is_implicit_entry(member.name))
      fail(Code::usage, "the name ", member.name, " is reserved");
    member.about = member.loads ? member.participant->describe() : member.participant->glance();
    pass_on_warnings(member);
  }
  for (Member& member : members) {
    if (!member.about.to_name.empty())
      member.about = member.participant->take_names(names_from_modules(member, members));
  }
}

const Ranks* Run::begin(const Ranks* given) {
  if (std::exchange(has_begun_, true)) return given;
  try {
    describe_members();
  } catch (const std::exception&) {
    for (Member& member : members) member.about = member.participant->glance();
    check_together(front_end.default_ranks ? ranks_for(given) : given, [] { throw; });
  }
  const Ranks* const ranks = ranks_for(given);
  if (ranks == nullptr) warn_of_shared_state();
  if (is_whole) std::ranges::move(implicit_members(*this, implicit_), std::back_inserter(members));
  const auto has_shards = [](const Member& member) { return !member.about.shards.empty(); };
  if (std::ranges::none_of(members, has_shards)) return ranks;
  ranks_ = std::make_shared<Ranks>(*ranks);
  check_together(ranks_.get(), [&] {
    for (const Member& member : members) {
      for (const auto& [key, part] : member.about.shards) ranks_->declare(part.local, part.shard);
    }
  });
  return ranks_.get();
}

const Ranks* Run::ranks_for(const Ranks* given) {
  const auto is_partial = [](const Member& member) { return member.about.is_partial; };
  if (given != nullptr || std::ranges::none_of(members, is_partial)) return given;
  if (!front_end.default_ranks)
    fail(Code::usage, "for DTensors or ZeRO, create the directory with ranks");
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
  for (const std::string& warning : member.participant->take_remarks().warnings)
    warn(member, warning);
}

}  // namespace optstate::detail
