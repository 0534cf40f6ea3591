// One save or load that all ranks make together, as a series of rounds.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "optstate/value.hpp"
#include "sharding/connection.hpp"

namespace optstate::detail {

/// In a round each rank sends rank 0 a message and gets a reply. Its outcome is one key that is set
/// once, by rank 0 or by a rank that tires of waiting, so no two ranks see different outcomes.
/// Use it from one thread at a time.
class Collective {
 public:
  /// Takes the next place in the order of operations. Null stands for one process alone.
  explicit Collective(const Ranks* ranks);
  Collective(const Collective&) = delete;
  Collective& operator=(const Collective&) = delete;
  ~Collective();

  int rank() const { return connection_ ? connection_->rank : 0; }
  int size() const { return connection_ ? connection_->size : 1; }

  /// Runs on rank 0. Takes each rank's message, and returns each one's reply, or one for all.
  using Receive = std::function<Value(int rank)>;
  using Decide = std::function<std::vector<Value>(const Receive&)>;

  /// Throws on all ranks if one has failed or stays silent, or if `decide` throws.
  Value exchange(const Value& message, const Decide& decide);
  void agree();
  /// Returns to each rank what `make` gives on rank 0.
  Value broadcast(const std::function<Value()>& make);

  /// Whether the store failed in a round, whose outcome this rank therefore does not know.
  bool is_cut_off() const { return state_ == State::cut_off; }

  /// Runs `body`. A failure of its own fails the round that the others enter next, so `body` must
  /// do nothing that can fail after the operation's last round.
  void guard(const std::function<void()>& body);

 private:
  enum class State : std::uint8_t { running, cut_off, failed };

  Value run_round(const std::string& mail, const Decide& decide);
  std::string lead(const std::string& mail, const Decide& decide);
  std::string follow();
  std::string key(const char* kind, int rank = 0) const;
  std::vector<int> silent_ranks() const;

  std::shared_ptr<Connection> connection_;  // Null for one rank.
  std::string name_;
  int round_ = 0;
  State state_ = State::running;
};

/// Runs a check that comes before an operation has its Collective. If that throws, the operation
/// fails on the other ranks too, and all stay in step. `ranks` may be null.
void check_together(const Ranks* ranks, const std::function<void()>& check);

}  // namespace optstate::detail
