#include "sharding/collective.hpp"

#include <algorithm>

#include "optstate/detail/access.hpp"
#include "sharding/message.hpp"
#include "state/failure.hpp"

namespace optstate::detail {
namespace {

// The first byte of a message or an outcome.
constexpr char kWentWell = '+';
constexpr char kWentWrong = '-';

std::string failure_mail(const Error& error) {
  return kWentWrong + encode_message(value_of_error(error));
}

Error error_in(const std::string& mail) { return error_of_value(decode_message(mail.substr(1))); }

// Empty if `body` returns.
std::string failure_of(const std::function<void()>& body) {
  try {
    doing("", body);
    return {};
  } catch (const Error& error) {
    return failure_mail(error);
  } catch (const std::exception& error) {
    return failure_mail({"", {{.code = Code::usage, .message = error.what()}}});
  }
}

// Each distinct problem stands once, with its ranks unless all have it.
void throw_failures(const std::vector<std::string>& mails) {
  Dict<std::pair<Problem, std::vector<int>>> distinct;
  std::string hint;
  for (int rank = 0; rank < std::ssize(mails); ++rank) {
    if (mails[rank].front() != kWentWrong) continue;
    const Error error = error_in(mails[rank]);
    if (hint.empty()) hint = error.hint();
    for (const Problem& problem : error.problems()) {
      auto& [kept, ranks] = distinct[to_string(problem)];
      kept = problem;
      if (ranks.empty() || ranks.back() != rank) ranks.push_back(rank);
    }
  }
  Problems problems;
  for (auto& entry : distinct) {
    auto& [problem, ranks] = entry.second;
    if (ranks.size() < mails.size()) problem.message += " (on " + ranks_text(ranks) + ")";
    problems.push_back(std::move(problem));
  }
  if (!problems.empty()) throw Error("", std::move(problems), hint);
}

}  // namespace

Collective::Collective(const Ranks* ranks) {
  if (ranks == nullptr || ranks->size() == 1) return;
  connection_ = Access::connection(*ranks);
  name_ = std::to_string(connection_->operations++);
}

// Rank 0 may host the store, so it stays a little for the others to read the last outcome.
Collective::~Collective() {
  if (connection_ == nullptr || round_ == 0 || is_cut_off()) return;
  try {
    const std::string left = name_ + "/left";
    const auto all_left = [&] { return connection_->add(left, 0) == size() - 1; };
    if (rank() != 0) {
      connection_->add(left, 1);
    } else if (poll_for(std::min(connection_->timeout, std::chrono::milliseconds(2000)),
                        all_left)) {
      connection_->erase(left);
      for (; round_ > 0; --round_) connection_->erase(key("outcome"));
    }
  } catch (...) {  // NOLINT(bugprone-empty-catch): the outcome is known, and only keys are left.
  }
}

std::string Collective::key(const char* kind, int rank) const {
  return c10::str(name_, "/", round_, "/", kind, "/", rank);
}

std::vector<int> Collective::silent_ranks() const {
  std::vector<int> silent;
  for (int other = 0; other < size(); ++other) {
    if (!connection_->has(key("here", other))) silent.push_back(other);
  }
  return silent;
}

std::string Collective::lead(const std::string& mail, const Decide& decide) {
  int arrived = 1;
  const auto all_arrived = [&] {
    while (arrived < size() && connection_->has(key("here", arrived))) ++arrived;
    return arrived == size();
  };
  poll_for(connection_->timeout, [&] { return all_arrived() || connection_->has(key("outcome")); });
  if (const std::vector<int> silent = all_arrived() ? std::vector<int>() : silent_ranks();
      !silent.empty())
    return connection_->propose(key("outcome"),
                                failure_mail({"", {silence_of(silent, connection_->timeout)}}));

  const std::string failure = failure_of([&] {
    std::vector<std::string> mails = {mail};
    for (int other = 1; other < size(); ++other)
      mails.push_back(connection_->take(key("mail", other)));
    throw_failures(mails);
    const std::vector<Value> replies =
        decide([&](int other) { return decode_message(mails.at(other).substr(1)); });
    std::string bytes;
    for (int other = 0; other < size() && !replies.empty(); ++other) {
      if (other < std::ssize(replies)) bytes = encode_message(replies[other]);
      connection_->put(key("reply", other), bytes);
    }
  });
  std::string outcome =
      connection_->propose(key("outcome"), failure.empty() ? std::string(1, kWentWell) : failure);
  for (int other = 0; other < size(); ++other) connection_->erase(key("here", other));
  return outcome;
}

// An outcome that is already there stands, whatever this rank proposes.
std::string Collective::follow() {
  const auto is_settled = [&] { return connection_->has(key("outcome")); };
  std::vector<int> silent;
  if (!poll_for(connection_->timeout, is_settled)) {
    silent = silent_ranks();
    // With everyone there, rank 0 gets as long again to decide.
    if (silent.empty()) poll_for(connection_->timeout, is_settled);
  }
  if (silent.empty()) silent = {0};
  return connection_->propose(key("outcome"),
                              failure_mail({"", {silence_of(silent, connection_->timeout)}}));
}

Value Collective::run_round(const std::string& mail, const Decide& decide) {
  ++round_;
  state_ = State::cut_off;
  if (rank() != 0) connection_->put(key("mail", rank()), mail);
  connection_->put(key("here", rank()), "");
  const std::string outcome = rank() == 0 ? lead(mail, decide) : follow();
  if (outcome.front() == kWentWrong) {
    state_ = State::failed;
    throw error_in(outcome);
  }
  const std::string reply = key("reply", rank());
  Value answer = connection_->has(reply) ? decode_message(connection_->take(reply)) : Value();
  state_ = State::running;
  return answer;
}

Value Collective::exchange(const Value& message, const Decide& decide) {
  if (connection_ != nullptr) return run_round(kWentWell + encode_message(message), decide);
  std::vector<Value> replies = decide([&](int) { return message; });
  return replies.empty() ? Value() : std::move(replies.front());
}

void Collective::agree() {
  exchange({}, [](const Receive&) { return std::vector<Value>(); });
}

Value Collective::broadcast(const std::function<Value()>& make) {
  return exchange({}, [&](const Receive&) { return std::vector<Value>(1, make()); });
}

void Collective::guard(const std::function<void()>& body) {
  try {
    body();
  } catch (const std::exception&) {
    if (connection_ == nullptr || state_ != State::running) throw;
    run_round(failure_of([] { throw; }), {});
    throw;
  }
}

void check_together(const Ranks* ranks, const std::function<void()>& check) {
  try {
    check();
  } catch (const std::exception&) {
    Collective(ranks).guard([] { throw; });
  }
}

}  // namespace optstate::detail
