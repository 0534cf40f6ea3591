#include "sharding/disagreement.hpp"

#include "sharding/connection.hpp"
#include "sharding/encoding.hpp"

namespace optstate::detail {
namespace {

// Each distinct problem stands once, with its ranks unless all have it.
void throw_failures(const std::vector<Mail>& mails) {
  Dict<std::pair<Problem, std::vector<int>>> distinct;
  std::string hint;
  for (int rank = 0; rank < std::ssize(mails); ++rank) {
    if (mails[rank].failure.problems.empty()) continue;
    const Error error = error_from(mails[rank].failure);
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

// A rank that failed before its call began has no verb, and one that failed in it has no round.
void require_in_step(const std::vector<Mail>& mails, bool by_round) {
  Dict<std::vector<int>> places;
  for (int rank = 0; rank < std::ssize(mails); ++rank) {
    const Mail& mail = mails[rank];
    if (!mail.call.verb.empty()) places[by_round ? mail.round : mail.call.verb].push_back(rank);
  }
  if (places.size() < 2) return;
  std::vector<std::string> parts;
  for (const auto& [place, ranks] : places) {
    const Call& call = mails[ranks.front()].call;
    parts.push_back(c10::str(ranks_text(ranks), ranks.size() == 1 ? " is in " : " are in ",
                             call.verb, "(", call.subject, ")",
                             by_round ? ", at its round '" + place + "'" : ""));
  }
  throw Error(
      "",
      {{.code = Code::usage, .message = "the ranks are out of step: " + c10::Join("; ", parts)}},
      by_round ? "every rank must pass the same options, such as dry_run" : kInStepHint);
}

}  // namespace

std::vector<std::string> requests_in(std::vector<std::string> mails) {
  std::vector<Mail> opened;
  for (std::string& bytes : mails) {
    if (decode_message<std::int64_t>(bytes) != kProtocolVersion)
      fail(Code::wrong_version, "rank ", opened.size(),
           " runs another version of optstate than rank 0; install the same one on every node");
    opened.push_back(decode_message<Mail>(std::exchange(bytes, {})));
  }
  require_in_step(opened, /*by_round=*/false);
  throw_failures(opened);
  require_in_step(opened, /*by_round=*/true);
  for (std::size_t rank = 0; rank < mails.size(); ++rank)
    mails[rank] = std::move(opened[rank].request);
  return mails;
}

}  // namespace optstate::detail
