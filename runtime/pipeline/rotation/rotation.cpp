#include "pipeline/rotation/rotation.hpp"

#include <unistd.h>

#include <algorithm>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "formats/registry.hpp"
#include "optstate/detail/access.hpp"
#include "pipeline/load/load.hpp"
#include "pipeline/save/background_save.hpp"
#include "pipeline/save/save.hpp"
#include "pipeline/whole/checks.hpp"
#include "sharding/collective.hpp"

namespace optstate::detail {
namespace {

// Problems that follow from damage may stand beside it.
bool is_damage(const Error& error) {
  return error.code() != Code::partly_loaded &&
         std::ranges::any_of(error.problems(), [](const Problem& problem) {
           return problem.code == Code::damaged || problem.code == Code::bad_format;
         });
}

template <class Options>
void use_own(Options& options, const DirectoryOptions& own) {
  if (options.ranks == nullptr) options.ranks = own.ranks;
  if (options.ranks != own.ranks && (own.ranks == nullptr || Access::connection(*options.ranks) !=
                                                                 Access::connection(*own.ranks)))
    fail(Code::usage, "give the ranks to the directory, not to this call");
  if (options.storage != nullptr && options.storage != own.storage)
    fail(Code::usage, "give the storage to the directory, not to this call");
  options.storage = own.storage;
}

// A directory's calls are collective from its start, or never.
template <class Options>
void begin_run(Run& run, Options& options, const DirectoryOptions& own) {
  check_together(own.ranks, [&] { use_own(options, own); });
  run.front_end.default_ranks = {};
  options.ranks = run.begin(options.ranks);
}

std::string steps_in(const Listing& listed) {
  std::set<std::int64_t> steps(listed.complete.begin(), listed.complete.end());
  for (const Generation& each : listed.set_aside) steps.insert(each.step);
  std::vector<std::string> names;
  names.reserve(steps.size());
  for (const std::int64_t step : steps) names.push_back(std::to_string(step));
  return names.empty() ? "none" : last_ones_joined(names);
}

Error lack_of_manifest(const std::filesystem::path& path) {
  return {"cannot load " + path.string(),
          {{.code = Code::damaged,
            .message = "it has no manifest: its save did not finish, or the manifest was lost"}}};
}

}  // namespace

Rotation::Rotation(const std::filesystem::path& directory, const DirectoryOptions& options)
    : options_(options) {
  naming_action("cannot use the directory " + directory.string(), [&] {
    if (directory.empty()) fail(Code::io, "the path is empty");
    files_ = std::make_shared<StepFiles>(Location(directory, options.storage).absolute());
    if (options.keep_last < 1 || options.keep_every < 0 || options.keep_best < 0)
      fail(Code::usage, "keep_last must be 1 or more, and keep_every and keep_best 0 or more");
    const Listing listed = agreed_listing("CheckpointDirectory", [&] {
      if (!options.read_only) files_->become_writer();
    });
    if (!listed.complete.empty()) newest_ = listed.complete.back();
  });
}

Listing Rotation::agreed_listing(const char* verb, const std::function<void()>& first) const {
  Listing listed = Collective(options_.ranks, {verb, files_->directory().path().filename()})
                       .exchange(ListSteps(), [&](const auto&) {
                         if (first) first();
                         return std::vector{files_->list()};
                       });
  files_->adopt(listed);
  return listed;
}

Listing Rotation::listing_to_resume() const {
  Listing listed;
  naming_action("cannot resume from " + files_->directory().text(),
                [&] { listed = agreed_listing("resume"); });
  return listed;
}

Resumed Rotation::resume_step(std::int64_t step, Run& run, const LoadOptions& options) {
  const Listing listed = listing_to_resume();
  std::optional<Location> place;
  for (const Generation& each : listed.set_aside) {
    if (each.step == step) place = files_->place_of(each);
  }
  if (std::ranges::binary_search(listed.complete, step)) place = files_->place_of(step);
  if (!place) {
    throw Error("cannot resume from " + files_->directory().text(),
                {{.code = Code::missing,
                  .message = c10::str("it has no step ", step, "; it has ", steps_in(listed))}});
  }
  Resumed resumed{step, load_file(place->path(), run, Selection::all_entries, options)};
  if (options.dry_run) return resumed;
  newest_ = step;
  went_back_ = true;
  return resumed;
}

std::optional<Resumed> Rotation::resume_from(const Listing& listed, Run& run,
                                             const LoadOptions& options) const {
  Resumed resumed;
  Problems problems;
  for (auto step = listed.complete.rbegin(); step != listed.complete.rend() && !resumed.step;
       ++step) {
    try {
      resumed.report = load_file(path_of(*step), run, Selection::all_entries, options);
      resumed.step = *step;
    } catch (const Error& error) {
      run.restart();
      if (options_.read_only &&
          (error.code() == Code::busy || ((is_damage(error) || error.code() == Code::io) &&
                                          listing_to_resume().complete != listed.complete)))
        return std::nullopt;
      if (!is_damage(error)) throw;
      resumed.skipped.push_back({*step, error});
      problems.push_back({.code = Code::damaged,
                          .message = to_string(error.problems().front()),
                          .entry = path_of(*step).filename()});
    }
  }
  if (!resumed.step && !listed.complete.empty()) {
    throw Error(c10::str("cannot resume from ", files_->directory().text(),
                         ", where every checkpoint is damaged"),
                std::move(problems));
  }
  // A first save that was killed leaves one of these, and must not keep the run from starting.
  for (const std::int64_t step : listed.without_manifest) {
    if (step > resumed.step) resumed.skipped.push_back({step, lack_of_manifest(path_of(step))});
  }
  std::ranges::sort(resumed.skipped, std::greater(), &Resumed::Skipped::step);
  return resumed;
}

Resumed Rotation::resume(Run run, LoadOptions options) {
  wait();
  const std::string action = "cannot resume from " + files_->directory().text();
  naming_action(action, [&] {
    run.skip(options.skip);
    begin_run(run, options, options_);
  });
  if (const auto step = std::exchange(options.step, {})) return resume_step(*step, run, options);
  constexpr int kMostAttempts = 1000;
  for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
    std::optional<Resumed> resumed = resume_from(listing_to_resume(), run, options);
    if (!resumed) continue;
    if (!resumed->step) naming_action(action, [&] { check_without_file(run, options); });
    for (const Resumed::Skipped& skipped : resumed->skipped) damaged_.insert(skipped.step);
    if (options.dry_run && went_back_) return *std::move(resumed);
    newest_ = resumed->step;
    went_back_ = false;
    return *std::move(resumed);
  }
  throw Error(action, {{.code = Code::busy,
                        .message = "its writer removes each checkpoint before it can be opened"}});
}

void Rotation::require_savable(std::int64_t step) const {
  if (options_.read_only) fail(Code::usage, "the directory was opened read-only");
  if (step < 0) fail(Code::usage, "a step cannot be negative");
  if (step < newest_)
    fail(Code::usage, "it has the later step ", *newest_,
         ", which a resume would choose; resume from it or from an earlier step, or use another "
         "directory");
}

void Rotation::start_save(std::int64_t step, Run& run, SaveOptions options, bool in_background) {
  const Ranks alone({}, 0, 1);
  naming_action(c10::str("cannot save step ", step, " in ", files_->directory().text()), [&] {
    begin_run(run, options, options_);
    check_together(options_.ranks, [&] {
      require_savable(step);
      if (format_for(path_of(step), options.format) != Format::native)
        fail(Code::usage, "a CheckpointDirectory holds only optstate's own format");
    });
    if (went_back_) {
      agreed_listing("save", [&] { files_->set_aside_after(newest_.value()); });
      damaged_.erase(damaged_.upper_bound(newest_.value()), damaged_.end());
      went_back_ = false;
    }
    check_together(options_.ranks, [&] {
      // The step may be there in the other form, since a run can resume on any number of ranks.
      const Location place = files_->place_of(step);
      if (options.ranks == nullptr) {
        if (place.is_directory()) options.ranks = &alone;
      } else if (files_->is_writer() && damaged_.contains(step) && !place.is_directory()) {
        files_->remove(step);
      }
    });
  });
  const std::filesystem::path path = path_of(step);
  files_->forget(step);
  std::set<std::int64_t> damaged = damaged_;
  damaged.erase(step);
  const Committed rotate = [files = files_, step, damaged, keep = options_] {
    files->remove_old(step, damaged, keep);
  };
  if (!in_background) {
    save_file(path, run, options, rotate);
    return note_saved(step);
  }
  auto started = std::make_shared<Pending>(
      Pending{save_file_async(path, run, options, rotate), step, ::getpid()});
  const std::scoped_lock lock(mutex_);
  pending_.swap(started);
}

void Rotation::note_saved(std::int64_t step) {
  newest_ = std::max(newest_.value_or(step), step);
  damaged_.erase(step);
}

void Rotation::save(std::int64_t step, Run run, SaveOptions options, bool in_background) {
  Problems problems = as_earlier_failure(finish_pending());
  if (problems.empty()) return start_save(step, run, std::move(options), in_background);
  // That failure must not cost this checkpoint, which may be the last before a preemption.
  const std::size_t earlier = problems.size();
  collect_problems("", problems, [&] {
    start_save(step, run, std::move(options), in_background);
    wait();
  });
  const bool was_saved = problems.size() == earlier;
  throw Error(c10::str("step ", step, was_saved ? " was saved in " : " was not saved in ",
                       files_->directory().text()),
              std::move(problems));
}

std::exception_ptr Rotation::finish_pending() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Pending> pending = pending_;
  lock.unlock();
  std::exception_ptr failure;
  const bool is_own = pending != nullptr && pending->process == ::getpid();
  try {
    if (is_own) pending->handle.wait();
  } catch (const std::exception&) {
    if (!pending->handle.done()) throw;
    failure = std::current_exception();
  }
  lock.lock();
  if (is_own && !failure) note_saved(pending->step);
  if (pending_ == pending) pending_.reset();
  return failure;
}

void Rotation::wait() {
  if (const std::exception_ptr failure = finish_pending()) std::rethrow_exception(failure);
}

}  // namespace optstate::detail
