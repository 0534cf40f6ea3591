#include "pipeline/rotation/retention.hpp"

#include <algorithm>

namespace optstate::detail {
namespace {

bool is_sound(const Candidate& each) { return each.account->is_healthy() && !each.is_damaged; }

void enter_reasons(const std::vector<Candidate>& own, const DirectoryOptions& options) {
  std::vector<Account*> scored;
  for (const Candidate& each : own) {
    Account& account = *each.account;
    if (account.best_of <= options.keep_best || !account.is_healthy()) account.best_of = 0;
    if (!is_sound(each)) continue;
    if (options.keep_every != 0 && each.generation.step % options.keep_every == 0)
      account.is_for_good = true;
    if (account.score) scored.push_back(&account);
  }
  std::ranges::stable_sort(scored, {}, &Account::score);
  scored.resize(std::min(std::ssize(scored), options.keep_best));
  for (Account* best : scored) best->best_of = std::max(best->best_of, options.keep_best);
}

}  // namespace

std::vector<Generation> expired_among(const std::vector<Candidate>& own, std::int64_t newest,
                                      const DirectoryOptions& options) {
  enter_reasons(own, options);
  std::vector<Generation> expired;
  std::vector<Generation> unhealthy;
  std::int64_t recent = 0;
  for (auto each = own.rbegin(); each != own.rend(); ++each) {
    const Account& account = *each->account;
    const bool is_recent = recent < options.keep_last;
    if (is_sound(*each) && each->generation.step <= newest) ++recent;
    if (account.is_for_good || account.best_of > 0) continue;
    if (!is_recent) expired.push_back(each->generation);
    if (is_recent && !account.is_healthy()) unhealthy.push_back(each->generation);
  }
  // The first shows where the run went bad, and the last two where it is now.
  const auto saved = std::ranges::find(unhealthy, newest, &Generation::step);
  if (saved != unhealthy.end()) std::rotate(unhealthy.begin(), saved, saved + 1);
  if (unhealthy.size() > 3)
    expired.insert(expired.end(), unhealthy.begin() + 2, unhealthy.end() - 1);
  return expired;
}

}  // namespace optstate::detail
