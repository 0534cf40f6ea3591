// Proves, in a unit test, that a checkpoint holds all that a run needs.
#pragma once

#include <functional>
#include <memory>

#include "optstate/checkpoint.hpp"

namespace optstate {

namespace detail {
struct RehearsedRun {
  Checkpoint* checkpoint;
  std::function<void()> step;  // Owns the run.
};
void rehearse_runs(const std::function<RehearsedRun()>& build, int steps, const Ranks* ranks);
}  // namespace detail

/// `build()` returns a fresh run, or a smart pointer to one, with a `Checkpoint checkpoint` and a
/// `step()`. This takes `steps` steps, saves, and takes as many more. It then resumes in a fresh
/// run, and rolls the first one back, and each must repeat those steps bit for bit. Otherwise it
/// throws an Error with Code::diverged, which names what differed first and the likely cause.
///
/// It uses the temporary folder, and leaves no file behind. With `ranks` it is collective, and they
/// must share that folder. `build()` then declares its shards on those ranks.
template <class Build>
void rehearse(const Build& build, int steps = 4, const Ranks* ranks = nullptr) {
  detail::rehearse_runs(
      [&] {
        // Built in place, since a checkpoint refers to the run's members.
        const std::shared_ptr<decltype(build())> built(new auto(build()));
        if constexpr (requires { (*built)->checkpoint; }) {
          return detail::RehearsedRun{&(*built)->checkpoint, [built] { (*built)->step(); }};
        } else {
          return detail::RehearsedRun{&built->checkpoint, [built] { built->step(); }};
        }
      },
      steps, ranks);
}

}  // namespace optstate
