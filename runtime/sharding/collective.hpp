// One call that all ranks make together, as a series of rounds.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "sharding/connection.hpp"
#include "sharding/encoding.hpp"

namespace optstate::detail {

/// Each rank's request in a round. Only one is decoded at a time, since there may be thousands.
template <class Request>
struct Inbox {
  int size() const { return static_cast<int>(encoded.size()); }
  Request from(int rank) const { return decode_message<Request>(encoded.at(rank)); }

  const std::vector<std::string>& encoded;
};

/// In a round each rank sends rank 0 a request and gets a reply. Its outcome is one key that is set
/// once, by rank 0 or by a rank that stops waiting, so no two ranks see different outcomes.
/// Use it from one thread at a time.
class Collective {
 public:
  /// Takes the next place in the order of calls. Null stands for one process alone.
  Collective(const Ranks* ranks, Call call);
  Collective(const Collective&) = delete;
  Collective& operator=(const Collective&) = delete;
  ~Collective();

  int rank() const { return connection_ ? connection_->rank : 0; }
  int size() const { return connection_ ? connection_->size : 1; }
  /// Null for one rank.
  Connection* connection() const { return connection_.get(); }

  /// `decide` runs on rank 0. It takes an Inbox, and returns each rank's reply, or one for all.
  /// Throws on all ranks if one has failed, stays silent or is in another call, or if `decide`
  /// throws.
  template <class Request, class Decide>
  typename Request::Reply exchange(const Request& request, const Decide& decide) {
    const auto reply_to = [&](const std::vector<std::string>& requests) {
      std::vector<std::string> replies;
      for (const auto& reply : decide(Inbox<Request>{requests}))
        replies.push_back(encode_message(reply));
      return replies;
    };
    return decode_message<typename Request::Reply>(
        run_round({.round = Request::kRound, .request = encode_message(request)}, reply_to));
  }
  void agree();

  /// Whether the store failed in a round, whose outcome this rank therefore does not know.
  bool is_cut_off() const { return state_ == State::cut_off; }

  /// Runs `body`. A failure of its own fails the round that the others enter next, so `body` must
  /// do nothing that can fail after the call's last round. An interruption waits for nobody.
  void guard(const std::function<void()>& body);

 private:
  enum class State : std::uint8_t { running, cut_off, failed };
  using ReplyTo = std::function<std::vector<std::string>(const std::vector<std::string>&)>;

  std::string run_round(Mail mail, const ReplyTo& reply_to);
  Outcome lead(const ReplyTo& reply_to);
  Outcome decide(const ReplyTo& reply_to) const;
  Outcome follow();
  /// The outcome that stands, which is `wanted` only if there was none.
  Outcome settle(const Outcome& wanted) const;
  Outcome settle_as_stopped() const;
  Outcome settle_as_silent(const std::vector<int>& silent) const;
  [[noreturn]] void fail_as(const Outcome& outcome);
  std::string key(const char* kind, int rank = 0) const;
  std::vector<std::string> mail_keys() const;
  std::vector<int> silent_ranks() const;
  std::string call_text() const;

  std::shared_ptr<Connection> connection_;
  Call call_;
  std::uint64_t number_ = 0;
  int round_ = 0;
  State state_ = State::running;
  bool all_have_come_ = false;  // To the last round.
};

/// A call of its own, in which each rank gets the distinct texts of all. `ranks` may be null.
std::vector<std::string> gathered(const Ranks* ranks, const char* verb,
                                  std::vector<std::string> own);

/// Runs a check that comes before a call has its Collective. If that throws, the call fails on the
/// other ranks too, and all stay in step. `ranks` may be null.
void check_together(const Ranks* ranks, const std::function<void()>& check);

}  // namespace optstate::detail
