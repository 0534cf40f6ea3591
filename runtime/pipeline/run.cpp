#include "pipeline/run.hpp"

#include <algorithm>
#include <iostream>

#include "pipeline/live_optimizer.hpp"
#include "sharding/collective.hpp"

namespace optstate::detail {

Split Member::split() const {
  if (about.schema != nullptr) return split_of(*about.schema);
  return about.role == Role::module ? Split::by_tensor : Split::not_at_all;
}

bool Member::answers_to(const std::string& kind) const {
  return std::ranges::count(about.former_kinds, kind) > 0;
}

const Ranks* Run::begin(const Ranks* given) {
  if (std::exchange(has_begun_, true)) return given;
  try {
    for (Member& member : members) {
      member.about = member.loads ? member.participant->describe() : member.participant->glance();
      pass_on_warnings(member);
    }
  } catch (const std::exception&) {
    for (Member& member : members) member.about = member.participant->glance();
    check_together(front_end.default_ranks ? ranks_for(given) : given, [] { throw; });
  }
  const Ranks* const ranks = ranks_for(given);
  if (ranks == nullptr) warn_of_shared_state();
  const auto has_shards = [](const Member& member) { return !member.about.shards.empty(); };
  if (std::ranges::none_of(members, has_shards)) return ranks;
  ranks_ = std::make_shared<Ranks>(*ranks);
  check_together(ranks_.get(), [&] {
    for (const Member& member : members) {
      for (const auto& [local, shard] : member.about.shards) ranks_->declare(local, shard);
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
           return other.loads && other.about.role == Role::state && other.about.optimizer != 0 &&
                  other.about.optimizer == optimizer.about.optimizer;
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
  const std::string text = escaped(member.name.empty() ? message : member.name + ": " + message);
  if (front_end.warn) return front_end.warn(text);
  std::cerr << "optstate: " + text + "\n";
}

void Run::pass_on_warnings(const Member& member) const {
  for (const std::string& warning : member.participant->take_remarks().warnings)
    warn(member, warning);
}

}  // namespace optstate::detail
