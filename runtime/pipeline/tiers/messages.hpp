// What ranks say to each other about tiers. kProtocolVersion covers this file too.
#pragma once

#include "pipeline/tiers/local_step.hpp"
#include "sharding/messages.hpp"

namespace optstate::detail {

struct OpenTier : Nothing {
  static constexpr const char* kRound = "tier";
  struct Reply {
    std::string folder{};  // Inside `local`.
    std::string word{};    // Only this opening has it.
    static auto fields(auto& m) { return std::tie(m.folder, m.word); }
  };
};

struct FindNodes {
  static constexpr const char* kRound = "nodes";
  using Reply = Numbers;  // Each rank's leader.
  std::int64_t leader = 0;
  static auto fields(auto& m) { return std::tie(m.leader); }
};

/// From each node's leader.
struct ListLocal {
  static constexpr const char* kRound = "local steps";
  struct Reply {
    std::vector<LocalStep> steps{};  // Of the present branch, in rising order.
    bool has_others = false;
    bool was_used = false;  // By an earlier writer.
    static auto fields(auto& m) { return std::tie(m.steps, m.has_others, m.was_used); }
  };
  std::vector<LocalStep> committed{};
  static auto fields(auto& m) { return std::tie(m.committed); }
};

struct BeginSaving : Nothing {
  static constexpr const char* kRound = "branch";
  using Reply = LocalStep;  // All but the step.
};

/// From each node's leader: its files of one step.
struct FindFiles {
  static constexpr const char* kRound = "files";
  struct Reply {
    std::string id{};
    Numbers with_index{};  // Ranks to ask.
    Numbers with_own_file{};
    static auto fields(auto& m) { return std::tie(m.id, m.with_index, m.with_own_file); }
  };
  std::vector<std::string> names{};
  static auto fields(auto& m) { return std::tie(m.names); }
};

struct ReadLabels : Nothing {
  static constexpr const char* kRound = "labels";
  struct Reply {
    std::int64_t non_finite = 0;
    bool has_score = false;
    bool is_durable = false;
    static auto fields(auto& m) { return std::tie(m.non_finite, m.has_score, m.is_durable); }
  };
};

struct ChooseCopy {
  static constexpr const char* kRound = "copy";
  struct Reply {
    std::int64_t serial = -1;  // If no step waits on all ranks.
    Generation target{};
    std::string id{};
    static auto fields(auto& m) { return std::tie(m.serial, m.target, m.id); }
  };
  Numbers waiting{};  // Their serials.
  static auto fields(auto& m) { return std::tie(m.waiting); }
};

}  // namespace optstate::detail
