// The entries of one save or load, and what the engine decides about them as a whole.
#pragma once

#include <memory>

#include "pipeline/participant.hpp"

namespace optstate::detail {

enum class Language : std::uint8_t { cpp, python };

/// What only a front end can do.
struct FrontEnd {
  /// How a hint spells code.
  Language language = Language::cpp;
  /// Prints to stderr if it is empty.
  std::function<void(const std::string&)> warn{};
  /// Returns what puts the global generators back as they are now. May be empty.
  std::function<std::function<void()>()> remember_generators{};
  /// The processes that a sharded entry spans, if the call names none. Collective. May be empty.
  std::function<Ranks()> default_ranks{};
};

/// It borrows the participants.
class Run {
 public:
  Run(std::vector<Member> all, FrontEnd front = {})
      : members(std::move(all)), front_end(std::move(front)) {}

  /// Has the members describe themselves, unless they have since restart(). Returns the ranks of
  /// the call, which know every shard and last as long as the run, or null. A failure on one rank
  /// is thrown on all.
  const Ranks* begin(const Ranks* given);
  /// For a run whose members have been through a load.
  void restart() { has_begun_ = false; }

  /// Whether a member that loads drives this optimizer.
  bool is_scheduled(const Member& optimizer) const;

  /// For a step that only looks at a member. A loader may start an epoch then, and draw its seed.
  void keeping_generators(const Member& member, const std::function<void()>& step) const;

  void warn(const Member& member, const std::string& message) const;
  /// Those among the member's remarks.
  void pass_on_warnings(const Member& member) const;

  std::vector<Member> members;
  FrontEnd front_end;

 private:
  const Ranks* ranks_for(const Ranks* given);
  void warn_of_shared_state() const;

  bool has_begun_ = false;
  std::shared_ptr<Ranks> ranks_;
};

}  // namespace optstate::detail
