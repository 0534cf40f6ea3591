// All that ranks say to each other. In a round, each sends rank 0 a request and gets its `Reply`.
#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "state/mesh.hpp"

namespace optstate::detail {

/// Raise it with any change to this file. Ranks of different versions refuse each other.
inline constexpr std::int64_t kProtocolVersion = 6;

using Numbers = std::vector<std::int64_t>;

/// A public call that all ranks make. Only the verbs must be equal.
struct Call {
  std::string verb;
  std::string subject{};
  static auto fields(auto& m) { return std::tie(m.verb, m.subject); }
};

struct WireProblem {
  std::int64_t code = 0;
  std::string path{};  // An encoded List of keys.
  std::string message{};
  std::string expected{};
  std::string found{};
  std::string entry{};
  static auto fields(auto& m) {
    return std::tie(m.code, m.path, m.message, m.expected, m.found, m.entry);
  }
};

/// None if it has no problems.
struct Failure {
  std::vector<WireProblem> problems{};
  std::string hint{};
  static auto fields(auto& m) { return std::tie(m.problems, m.hint); }
};

/// Wraps each request. The version comes first in every version.
struct Mail {
  std::int64_t version = kProtocolVersion;
  Call call{};
  std::string round{};
  Failure failure{};
  std::string request{};
  static auto fields(auto& m) { return std::tie(m.version, m.call, m.round, m.failure, m.request); }
};

/// How a round ended, for all ranks.
struct Outcome {
  std::int64_t version = kProtocolVersion;
  Failure failure{};
  bool is_decided = false;  // By rank 0, from every rank's mail.
  Numbers silent{};         // Otherwise, the ranks that had sent none, if that was the cause.
  bool has_own_replies = false;
  std::string reply{};  // Otherwise, the one for all.
  static auto fields(auto& m) {
    return std::tie(m.version, m.failure, m.is_decided, m.silent, m.has_own_replies, m.reply);
  }
};

struct Nothing {
  static auto fields(auto& /*m*/) { return std::tie(); }
};

struct Agree : Nothing {
  static constexpr const char* kRound = "agree";
  using Reply = Nothing;
};

/// Each rank gets the distinct texts of all, in the order of the ranks.
struct Gather {
  static constexpr const char* kRound = "gather";
  using Reply = std::vector<std::string>;
  std::vector<std::string> texts{};
  static auto fields(auto& m) { return std::tie(m.texts); }
};

/// How a load's entries took their state, before the live tensors were overwritten.
struct Tried {
  static constexpr const char* kRound = "tried";
  using Reply = Tried;
  std::vector<std::string> stale{};  // The entries that used such a tensor.
  bool has_failed = false;           // Perhaps for that reason.
  bool loads_any = false;
  static auto fields(auto& m) { return std::tie(m.stale, m.has_failed, m.loads_any); }
};

struct Join {
  static constexpr const char* kRound = "join";
  using Reply = Nothing;
  std::int64_t rank_count = 0;
  static auto fields(auto& m) { return std::tie(m.rank_count); }
};

/// Which of the checkpoints that a step has had. The first is 1.
struct Generation {
  std::int64_t step = 0;
  std::int64_t number = 1;
  auto operator<=>(const Generation&) const = default;
  static auto fields(auto& m) { return std::tie(m.step, m.number); }
};

/// A directory's steps, each list in rising order.
struct Listing {
  Numbers complete{};
  std::vector<Generation> without_manifest{};
  std::vector<Generation> set_aside{};
  std::vector<Generation> current{};  // For each step that is past its first.
  bool operator==(const Listing&) const = default;
  static auto fields(auto& m) {
    return std::tie(m.complete, m.without_manifest, m.set_aside, m.current);
  }
};

struct ListSteps : Nothing {
  static constexpr const char* kRound = "list";
  using Reply = Listing;
};

/// For a step that may have a checkpoint already.
struct NameStep {
  static constexpr const char* kRound = "name";
  using Reply = Generation;
  std::int64_t non_finite = 0;
  static auto fields(auto& m) { return std::tie(m.non_finite); }
};

/// The last step that a rank's due() has answered.
struct Answered {
  static constexpr const char* kRound = "due";
  using Reply = Answered;
  std::int64_t rewinds = 0;  // How often the steps have gone back.
  std::int64_t step = -1;
  bool is_signalled = false;
  static auto fields(auto& m) { return std::tie(m.rewinds, m.step, m.is_signalled); }
};

// A save. A rank's units are the items that it holds, numbered through all of its entries.

struct EntryLayout {
  std::string name{};
  std::int64_t split = 0;
  std::string kind{};
  std::int64_t version = 0;
  /// Each unit's global names, encoded apart so that equal lists are decoded once. The rest of an
  /// entry has none.
  std::string names{};
  /// For each unit: its bytes; its group or -1; and -1, or its number of dimensions followed by the
  /// global shape, the offsets and the sizes.
  Numbers units{};
  Numbers per{};  // Its rank in the entry's mesh and that mesh's size, if it has one.
  static auto fields(auto& m) {
    return std::tie(m.name, m.split, m.kind, m.version, m.names, m.units, m.per);
  }
};

struct Offer {
  static constexpr const char* kRound = "offer";
  struct Reply {
    bool wants_layout = false;  // Rank 0 no longer has `plan`, so the round is repeated.
    std::string plan{};
    Numbers shared{};  // The units that other ranks hold too. Left out if `plan` is the offer's.
    static auto fields(auto& m) { return std::tie(m.wants_layout, m.plan, m.shared); }
  };
  std::string directory{};  // Its last name.
  std::string plan{};       // The last that this rank took part in.
  std::string layout{};     // Encoded EntryLayouts. Left out if they are as in `plan`.
  std::string options{};    // An encoded Map: by entry, a List of its groups' options.
  Mesh mesh{};
  static auto fields(auto& m) { return std::tie(m.directory, m.plan, m.layout, m.options, m.mesh); }
};

struct Fingerprints {
  static constexpr const char* kRound = "fingerprints";
  struct Reply {
    std::string id{};
    Numbers written{};  // Which of its shared units this rank writes.
    static auto fields(auto& m) { return std::tie(m.id, m.written); }
  };
  Numbers of_shared{};
  static auto fields(auto& m) { return std::tie(m.of_shared); }
};

struct Written {
  static constexpr const char* kRound = "written";
  using Reply = Nothing;
  std::int64_t checksum = 0;
  std::int64_t non_finite = 0;
  static auto fields(auto& m) { return std::tie(m.checksum, m.non_finite); }
};

// An export. A rank's tensors go by their positions in its offer.

struct WeightPart {
  std::string name{};
  std::int64_t dtype = 0;  // As it is to be written.
  Numbers shape{};
  Numbers place{};  // The offsets, and then the sizes.
  bool is_buffer = false;
  static auto fields(auto& m) { return std::tie(m.name, m.dtype, m.shape, m.place, m.is_buffer); }
};

struct OfferWeights {
  static constexpr const char* kRound = "weights";
  using Reply = Numbers;    // Those that other ranks hold too.
  std::string directory{};  // Its last name.
  std::vector<WeightPart> parts{};
  static auto fields(auto& m) { return std::tie(m.directory, m.parts); }
};

struct WeightSource {
  Numbers place{};
  std::int64_t rank = 0;
  bool is_handed_over = false;
  std::int64_t at = 0;  // If so, an offset in that rank's scratch file. Else a position.
  static auto fields(auto& m) { return std::tie(m.place, m.rank, m.is_handed_over, m.at); }
};

struct PlannedWeight {
  std::string name{};
  std::int64_t dtype = 0;
  Numbers shape{};
  std::vector<WeightSource> sources{};  // In the order of their offsets.
  static auto fields(auto& m) { return std::tie(m.name, m.dtype, m.shape, m.sources); }
};

struct PlannedFile {
  std::string name{};
  std::vector<PlannedWeight> weights{};
  static auto fields(auto& m) { return std::tie(m.name, m.weights); }
};

struct CompareWeights {
  static constexpr const char* kRound = "compare";
  struct Reply {
    std::string id{};
    bool is_single = false;  // Whether there is only one file.
    Numbers handed_over{};   // For each: its position, and its offset in the scratch file.
    std::vector<PlannedFile> files{};
    static auto fields(auto& m) { return std::tie(m.id, m.is_single, m.handed_over, m.files); }
  };
  Numbers fingerprints{};
  static auto fields(auto& m) { return std::tie(m.fingerprints); }
};

/// What a rank brings to a Meeting, which is no round.
struct Note {
  std::string meeting{};
  std::int64_t leader = 0;
  std::string text{};
  static auto fields(auto& m) { return std::tie(m.meeting, m.leader, m.text); }
};

// A load.

struct EntryClaims {
  std::string name{};
  std::int64_t item_count = 0;
  /// For each claim: the item's position; and -1, or its number of dimensions followed by the
  /// global shape, the offsets and the sizes.
  Numbers claims{};
  static auto fields(auto& m) { return std::tie(m.name, m.item_count, m.claims); }
};

struct EntryCover {
  std::string name{};
  Numbers unclaimed{};
  Numbers faulty{};  // Items whose live shards overlap or leave a gap, and what is wrong with each.
  std::vector<std::string> faults{};
  static auto fields(auto& m) { return std::tie(m.name, m.unclaimed, m.faulty, m.faults); }
};

struct Claim {
  static constexpr const char* kRound = "claim";
  struct Reply {
    std::vector<EntryCover> covers{};
    Mesh mesh{};  // Of all ranks.
    static auto fields(auto& m) { return std::tie(m.covers, m.mesh); }
  };
  std::string checkpoint{};  // Equal on all ranks if they opened the same one.
  std::vector<EntryClaims> entries{};
  Mesh mesh{};
  static auto fields(auto& m) { return std::tie(m.checkpoint, m.entries, m.mesh); }
};

}  // namespace optstate::detail
