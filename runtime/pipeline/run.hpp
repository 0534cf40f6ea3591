// The entries of one save or load, and what the engine decides about them as a whole.
#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "pipeline/participant.hpp"
#include "state/stopwatch.hpp"

namespace optstate::detail {

class KeptPlan;

enum class Language : std::uint8_t { cpp, python };

/// A process among those of its job.
struct Place {
  int rank = 0;
  int size = 1;
};

/// What only a front end can do.
struct FrontEnd {
  /// How a hint spells code.
  Language language = Language::cpp;
  /// Prints to stderr if it is empty.
  std::function<void(const std::string&)> warn{};
  /// Gets a line for each save and load that succeeds, perhaps on another thread. May be empty.
  std::function<void(const std::string&)> log{};

  /// The global generators' states by name: "torch", a device's name, "random" and "numpy". Each is
  /// a Map with its `state`, and perhaps `is_used`. Setting passes over a name that it does not
  /// know.
  std::function<Map()> get_generators{};
  std::function<void(const Map&)> set_generators{};
  /// Returns what puts them back as they are now. May be empty.
  std::function<std::function<void()>()> remember_generators{};

  /// The run that a directory last took these entries for, if any has.
  std::string run_id{};
  std::function<void(const std::string&)> set_run_id = [](const std::string&) {};

  /// This process in its job. The job's store is there only for a save that others might share.
  Place place{};
  c10::intrusive_ptr<c10d::Store> store{};
  /// The processes that a sharded entry spans, if the call names none. Collective. May be empty.
  std::function<Ranks()> default_ranks{};

  /// For an object that stands for a sharded tensor, as `whole` does. The first gives this
  /// process's part of it, or an undefined tensor if it is laid out unlike `whole`. The second
  /// makes one.
  std::function<at::Tensor(const at::Tensor&, const at::Tensor& whole)> local_of{};
  std::function<at::Tensor(const at::Tensor& whole, const at::Tensor& local)> shard_like{};
};

/// Whether a name is one of these, or a part of one, as `model/fc.weight` is of `model`.
bool is_among(const std::string& name, const std::vector<std::string>& wholes);

/// It borrows the participants.
class Run {
 public:
  Run(std::vector<Member> all, FrontEnd front = {})
      : members(std::move(all)), front_end(std::move(front)) {}

  /// Keeps those entries out of a load. Call it before begin().
  void skip(const std::vector<std::string>& names);
  /// Has the members describe themselves, unless they have since restart(), and adds the implicit
  /// ones. Returns the ranks of the call, which know every shard and last as long as the run, or
  /// null. A failure on one rank is thrown on all.
  const Ranks* begin(const Ranks* given);
  /// For a run whose members have been through a load.
  void restart();

  /// Whether a member that loads drives this optimizer.
  bool is_scheduled(const Member& optimizer) const;
  bool has_modules() const;
  /// As far as this process's members show it.
  Mesh mesh() const;
  /// Whether it holds more than weights and optimizers, which replicas have in common.
  bool has_own_state() const;

  /// For a step that only looks at a member. A loader may start an epoch then, and draw its seed.
  void keeping_generators(const Member& member, const std::function<void()>& step) const;

  void warn(const Member& member, const std::string& message) const;
  /// Those among the member's remarks.
  void pass_on_warnings(const Member& member) const;

  std::vector<Member> members;
  FrontEnd front_end;
  /// Whether it is a Checkpoint, and whether all of that takes part but for what is skipped.
  bool is_checkpoint = false;
  bool is_whole = false;
  bool has_global_generators = false;
  /// Of a Checkpoint, from one save to the next.
  std::shared_ptr<KeptPlan> kept_plan;
  /// A front end makes a run as its call starts.
  Stopwatch since_call;

 private:
  void describe_members();
  void join_parts(const Ranks* ranks);
  const Ranks* ranks_for(const Ranks* given);
  void warn_of_shared_state() const;

  bool has_begun_ = false;
  std::vector<Member> given_;  // As they were before begin().
  std::vector<std::string> skipped_;
  std::shared_ptr<Ranks> ranks_;
  std::vector<std::shared_ptr<Participant>> implicit_;
};

}  // namespace optstate::detail
