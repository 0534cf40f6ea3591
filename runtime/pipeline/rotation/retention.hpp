// Which of a run's checkpoints stay.
#pragma once

#include <set>

#include "optstate/checkpoint_directory.hpp"
#include "pipeline/rotation/record.hpp"

namespace optstate::detail {

struct Candidate {
  Generation generation;
  Account* account;
  bool is_damaged;
};

/// `own` are one run's checkpoints that are not set aside, in rising order, and `newest` is the
/// step that it has just saved. Enters each reason to stay in its account, and returns those with
/// none.
std::vector<Generation> expired_among(const std::vector<Candidate>& own, std::int64_t newest,
                                      const DirectoryOptions& options);

}  // namespace optstate::detail
