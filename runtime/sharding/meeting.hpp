// Ranks that save at one time, although their framework may not oblige them all to.
#pragma once

#include <optional>

#include "sharding/connection.hpp"

namespace optstate::detail {

/// How long a rank is waited for if it may never come.
inline constexpr std::chrono::milliseconds kPatience = std::chrono::seconds(10);

/// Many Accelerate scripts save on the main process alone, and Lightning saves from signal and
/// exception handlers. A Collective would fail there, and leave the ranks out of step. A meeting
/// goes on without those who are absent, and takes no place in the order of calls.
class Meeting {
 public:
  using Notes = std::vector<std::optional<std::string>>;

  /// Each rank's n-th meeting of one name is the same. Ranks with one `leader` meet each other.
  /// Without `patience`, all are sure to come. Null stands for one process alone.
  Meeting(const Ranks* ranks, const std::string& name, int leader,
          std::optional<std::chrono::milliseconds> patience);

  int rank() const { return connection_ ? connection_->rank : 0; }
  bool is_leader() const { return !connection_ || rank() == leader_; }

  /// The leader waits, and gets the note of each rank that came to it. The others get none.
  Notes gather(const std::string& note);
  /// For the leader, once.
  void announce(bool has_succeeded) const;
  /// For the others: waits for the announcement, and throws Error unless it is a success.
  void await_leader() const;

 private:
  std::string key(const char* kind) const;

  std::shared_ptr<Connection> connection_;
  int leader_;
  std::optional<std::chrono::milliseconds> patience_;
  std::string id_;
  bool is_first_ = false;
  std::int64_t followers_ = 0;
};

}  // namespace optstate::detail
