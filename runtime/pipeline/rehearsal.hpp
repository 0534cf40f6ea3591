// The one driver of rehearse(), for C++ and Python.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "pipeline/run.hpp"

namespace optstate::detail {

/// A hash of each part of some state, by its name.
using Digests = Dict<std::int64_t>;

class Rehearsed {
 public:
  virtual ~Rehearsed() = default;
  virtual void step() = 0;
  virtual void with_run(const std::function<void(const Run&)>& action) = 0;

  /// What a step may depend on beside the checkpoint's entries.
  struct Surroundings {
    Digests generators{};
    /// The trainer's members that were not added: those that could have been, and the others.
    Digests with_state{};
    Digests others{};
  };
  virtual Surroundings surroundings() = 0;
};

/// `build` is told whether first to put the global generators back as its first call found them.
/// It is collective if a save with `ranks`, which may be null, would be.
void rehearse_with(const std::function<std::unique_ptr<Rehearsed>(bool rewind)>& build, int steps,
                   const Ranks* ranks);

}  // namespace optstate::detail
