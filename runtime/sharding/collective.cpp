#include "sharding/collective.hpp"

#include <algorithm>

#include "optstate/detail/access.hpp"
#include "sharding/disagreement.hpp"
#include "state/failure.hpp"
#include "state/interruption.hpp"

namespace optstate::detail {
namespace {

// For a handler.
Failure current_failure() {
  try {
    naming_action("", [] { throw; });
  } catch (const Error& error) {
    return failure_of(error);
  } catch (const std::exception& error) {
    return failure_of({"", {{.code = Code::usage, .message = error.what()}}});
  }
  return {};
}

// For a handler.
bool is_stopping() {
  try {
    throw;
  } catch (const Error& error) {
    return error.code() == Code::cancelled;
  } catch (const std::exception&) {
    return false;
  } catch (...) {
    return true;
  }
}

// For a handler. A progress callback is simply asked again.
void put_off_stop() {
  try {
    throw;
  } catch (const Interrupted&) {
    put_off_interruption();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

std::string late_key(int rank) { return c10::str("late/", rank); }

}  // namespace

Collective::Collective(const Ranks* ranks, Call call) : call_(std::move(call)) {
  if (ranks == nullptr || ranks->size() == 1) return;
  connection_ = Access::connection(*ranks);
  number_ = connection_->calls++;
}

// Rank 0 may host the store, so it stays a little for the others to read the last outcome.
Collective::~Collective() {
  if (connection_ == nullptr || round_ == 0 || is_cut_off()) return;
  try {
    const std::string left = c10::str(number_, "/left");
    const auto all_left = [&] { return connection_->add(left, 0) == size() - 1; };
    const std::chrono::milliseconds patience(all_have_come_ ? 2000 : 300);
    if (rank() != 0) {
      connection_->add(left, 1);
    } else if (connection_->poll(all_left, patience)) {
      connection_->erase(left);
      for (; round_ > 0; --round_) connection_->erase(key("outcome"));
    }
  } catch (const Interrupted&) {
    put_off_interruption();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the outcome is known, and only keys are left.
  }
}

std::string Collective::key(const char* kind, int rank) const {
  return std::to_string(number_) + "/" + std::to_string(round_) + "/" + kind + "/" +
         std::to_string(rank);
}

std::vector<std::string> Collective::mail_keys() const {
  std::vector<std::string> keys;
  for (int other = 0; other < size(); ++other) keys.push_back(key("mail", other));
  return keys;
}

std::vector<int> Collective::silent_ranks() const {
  std::vector<int> silent;
  for (int other = 0; other < size(); ++other) {
    if (!connection_->has(key("mail", other))) silent.push_back(other);
  }
  return silent;
}

std::string Collective::call_text() const {
  return c10::str("call ", number_, ", ", call_.verb, "(", call_.subject, ")");
}

Outcome Collective::settle(const Outcome& wanted) const {
  const std::string bytes = connection_->propose(key("outcome"), encode_message(wanted));
  if (decode_message<std::int64_t>(bytes) != kProtocolVersion)
    fail(Code::wrong_version,
         "the ranks run different versions of optstate; install the same one on every node");
  return decode_message<Outcome>(bytes);
}

Outcome Collective::settle_as_stopped() const {
  const std::string message = c10::str("it was cancelled (on rank ", rank(), ")");
  return settle({.failure = failure_of({"", {{.code = Code::cancelled, .message = message}}})});
}

// A rank that came too late to its last call is not absent, but behind.
Outcome Collective::settle_as_silent(const std::vector<int>& silent) const {
  Error error("", {silence_of(silent, connection_->timeout)});
  if (const std::string late = late_key(silent.front()); connection_->has(late)) {
    const std::string message = c10::str("the ranks are out of step: rank ", rank(), " is in its ",
                                         call_text(), ", and rank ", silent.front(),
                                         " came too late for its ", connection_->get({late})[0]);
    error = Error("", {{.code = Code::timeout, .message = message}}, kInStepHint);
  }
  return settle({.failure = failure_of(error), .silent = {silent.begin(), silent.end()}});
}

Outcome Collective::decide(const ReplyTo& reply_to) const {
  Outcome outcome{.is_decided = true};
  try {
    std::vector<std::string> replies = reply_to(requests_in(connection_->get(mail_keys())));
    outcome.has_own_replies = replies.front().size() > kLargestStoreValue ||
                              std::ranges::count(replies, replies.front()) < std::ssize(replies);
    for (int other = 0; other < size() && outcome.has_own_replies; ++other)
      connection_->put(key("reply", other), replies[replies.size() == 1 ? 0 : other]);
    if (!outcome.has_own_replies) outcome.reply = std::move(replies.front());
  } catch (const std::exception&) {
    outcome.failure = current_failure();
  }
  return outcome;
}

Outcome Collective::lead(const ReplyTo& reply_to) {
  const std::vector<std::string> keys = mail_keys();
  std::span<const std::string> awaited(keys);
  connection_->poll([&] {
    awaited = connection_->without_leading_present(awaited);
    return awaited.empty() || connection_->has(key("outcome"));
  });
  const std::vector<int> silent = awaited.empty() ? std::vector<int>() : silent_ranks();
  return silent.empty() ? settle(decide(reply_to)) : settle_as_silent(silent);
}

Outcome Collective::follow() {
  const auto is_settled = [&] { return connection_->has(key("outcome")); };
  if (connection_->poll(is_settled)) return settle({});
  const std::vector<int> silent = silent_ranks();
  // With everyone there, rank 0 gets as long again to decide.
  if (silent.empty()) connection_->poll(is_settled);
  return settle_as_silent(silent.empty() ? std::vector{0} : silent);
}

void Collective::fail_as(const Outcome& outcome) {
  state_ = State::failed;
  if (outcome.is_decided || std::ranges::count(outcome.silent, rank()) == 0)
    throw error_from(outcome.failure);
  connection_->put(late_key(rank()), call_text());
  connection_->was_late = true;
  throw Error("",
              {{.code = Code::timeout,
                .message = c10::str(
                    "the ranks are out of step: the others had given up on their call ", number_,
                    " before rank ", rank(), " got this far in its ", call_text())}},
              std::string(kInStepHint) + ", and within the timeout");
}

std::string Collective::run_round(Mail mail, const ReplyTo& reply_to) {
  if (connection_ == nullptr) return reply_to({std::move(mail.request)}).front();
  ++round_;
  state_ = State::cut_off;
  mail.call = call_;
  const std::string bytes = encode_message(mail);
  connection_->put(key("mail", rank()), bytes);
  Outcome outcome;
  try {
    outcome = rank() == 0 ? lead(reply_to) : follow();
  } catch (...) {
    // Else the store failed, or a progress callback threw, and the outcome stays unknown.
    if (!is_stopping()) throw;
    put_off_stop();  // Where the round has succeeded after all, the call must go on.
    outcome = settle_as_stopped();
  }
  all_have_come_ = outcome.is_decided;
  if (outcome.is_decided) {
    connection_->erase(key("mail", rank()), bytes.size());
    if (connection_->was_late.exchange(false)) connection_->erase(late_key(rank()));
  }
  if (!outcome.failure.problems.empty()) fail_as(outcome);
  if (outcome.has_own_replies) outcome.reply = connection_->take(key("reply", rank()));
  state_ = State::running;
  return std::move(outcome.reply);
}

void Collective::agree() {
  exchange(Agree(), [](const auto&) { return std::vector<Nothing>(1); });
}

void Collective::guard(const std::function<void()>& body) {
  try {
    body();
  } catch (...) {
    if (connection_ == nullptr || state_ != State::running) throw;
    if (!is_stopping()) run_round({.failure = current_failure()}, {});
    ++round_;
    all_have_come_ = false;
    state_ = State::failed;
    Problems of_store;  // They must not hide why this rank stopped.
    collect_problems("", of_store, [&] { settle_as_stopped(); });
    throw;
  }
}

std::vector<std::string> gathered(const Ranks* ranks, const char* verb,
                                  std::vector<std::string> own) {
  return Collective(ranks, {verb}).exchange(Gather{std::move(own)}, [](const auto& inbox) {
    Dict<bool> seen;
    Gather::Reply all;
    for (int rank = 0; rank < inbox.size(); ++rank) {
      for (const std::string& text : inbox.from(rank).texts) {
        if (seen.insert(text, true)) all.push_back(text);
      }
    }
    return std::vector<Gather::Reply>(1, all);
  });
}

void check_together(const Ranks* ranks, const std::function<void()>& check) {
  try {
    check();
  } catch (...) {
    Collective(ranks, {}).guard([] { throw; });
  }
}

}  // namespace optstate::detail
