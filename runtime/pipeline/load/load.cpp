// The one load driver. Driver::load() is the whole of a load, from top to bottom.
#include "pipeline/load/load.hpp"

#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "device/streams.hpp"
#include "formats/layouts/select.hpp"
#include "formats/registry.hpp"
#include "optstate/save_handle.hpp"
#include "pipeline/dcp_views.hpp"
#include "pipeline/entry_keys.hpp"
#include "pipeline/load/changes.hpp"
#include "pipeline/load/distributed_load.hpp"
#include "pipeline/load/unmatched.hpp"
#include "pipeline/whole/checks.hpp"
#include "pipeline/whole/parts.hpp"
#include "state/heap.hpp"
#include "state/interruption.hpp"
#include "state/size_text.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

Expected expected_of(const std::vector<Pairing>& pairs) {
  Expected expected;
  const TensorVisitor count = [&](const Trail&, const Value& tensor) { expected.add(tensor); };
  for (const Pairing& pair : pairs) visit_tensors(pair.saved, count);
  return expected;
}

class Driver {
 public:
  Driver(Run run, Selection selection, const LoadOptions& options, std::filesystem::path path = {})
      : path_(std::move(path)),
        run_(std::move(run)),
        selection_(selection),
        options_(options),
        watch_(options.progress) {}

  LoadReport load(const std::string& action, const std::function<Opened()>& open) {
    // Tensors made in inference mode could never be trained.
    const c10::InferenceMode training(false);
    const at::NoGradGuard no_grad;
    options_.progress = watch_.progress();
    const StopCheck check = [&, by_progress = watch_.check()](Activity activity) {
      if (!is_applied_) by_progress(activity);
    };
    interruptibly(check, [&] {
      naming_action(action, [&] {
        run_.skip(options_.skip);
        options_.ranks = run_.begin(options_.ranks);
        if (options_.ranks == nullptr) return run(open());
        ranks_.emplace(path_, options_).collective().guard([&] { run(open()); });
      });
      // What a hook throws is the caller's own, and no failure to load.
      if (!options_.dry_run) finish();
    });
    for (const auto& [member, warning] : load_->warnings) run_.warn(*member, warning);
    load_->report.seconds = run_.since_call.seconds();
    if (run_.front_end.log && !path_.empty() && !options_.dry_run)
      run_.front_end.log("loaded " + escaped(path_.string()) + ": " + cost_of(load_->report));
    return std::move(load_->report);
  }

 private:
  void run(Opened opened) {
    plan(std::move(opened));
    if (options_.dry_run) return static_cast<void>(merged({.loads_any = load_->loads_any()}));
    Load& load = *load_;
    load.require_intact(load.transfer.read());
    finish_overlapped_copies();
    wait_if_any_is_pinned([&](const TensorVisitor& visit) {
      for (const at::Tensor& live : load.transfer.overwritten()) visit({}, live);
    });

    const ChangingState changing;
    Changes changes(load);
    Tried tried;
    undoing(changes, [&] {
      tried = merged(changes.try_out());
      changes.prepare_repeat(tried);
      if (tried.has_failed) overwrite_and_repeat(changes);
    });
    if (!tried.has_failed) past_undoing([&] { overwrite_and_repeat(changes); });
    [&]() noexcept {
      for (const Commit& commit : load.commits) commit();
    }();

    if (load.transfer.could_not_map()) {
      load.report.notes.emplace_back(kCouldNotMap);
      run_.warn({}, kCouldNotMap);
    }
    load.report.bytes_mapped = load.transfer.bytes_mapped();
    load.report.bytes_copied = load.transfer.bytes_copied();
    load.report.payload_verified =
        options_.verify_payload && load.early_reads_verified && load.transfer.all_verified();
  }

  // Each entry renames, matches, validates and places its state. Nothing live changes.
  void plan(Opened opened) {
    opened = in_best_view(std::move(opened), run_, options_);
    if (options_.per || has_rank_policy(options_))
      fail(Code::usage, "per and on_other_ranks concern one entry, so give them to add()");
    const Format format = opened.format;
    Document document = with_entries_for(
        taken_from_keys(selected(std::move(opened)), format, run_.members, options_), run_.members,
        selection_, options_);
    const Place here = options_.ranks != nullptr
                           ? Place{options_.ranks->rank(), options_.ranks->size()}
                           : run_.front_end.place;
    Origin origin = take_origin(document, here);
    if (format == Format::sharded) origin.saver = {here.rank, ranks_->saved_rank_count()};
    entries_ = pair_entries(std::move(document), run_.members, selection_, options_);
    std::vector<LoadReport::Renamed> renamed;
    if (ranks_) {
      renamed = ranks_->localize(entries_.pairs, entries_.unexpected, run_);
      options_.renames.clear();
      origin.has_other_mesh = format == Format::sharded && ranks_->are_other_ranks();
    }
    deal_to_parts(entries_, run_, renamed);
    const Expected expected = expected_of(entries_.pairs);
    constexpr std::size_t kHeapBytesOfTensor = 640;  // Their page faults would lead the profile.
    prepare_heap(expected.tensors * kHeapBytesOfTensor);
    Load& load = load_.emplace(options_, run_, expected);
    load.origin = origin;
    load.keys_may_be_text = format.keys_are_text;
    load.report = {.renamed = std::move(renamed), .dry_run = options_.dry_run};
    load.add(std::move(entries_.problems));

    load.resizes.read_policies(run_.members, load);
    if (load.resizes.are_possible())
      std::ranges::stable_partition(entries_.pairs, [](const Pairing& pair) {
        return pair.member->about.role != Role::optimizer &&
               pair.member->about.role != Role::implied;
      });
    for (Pairing& pair : entries_.pairs) load.plan(pair);
    report_unmatched_entries(entries_.missing, entries_.unexpected, load);
    require_schedulers(load);
    require_same_positions(load);
    load.require_no_problems();
  }

  Document selected(Opened opened) {
    if (opened.format == Format::sharded) {
      if (!ranks_) ranks_.emplace(path_, options_);
      return ranks_->select_sharded(opened);
    }
    Document document = select(std::move(opened.document), options_.key.value_or(""));
    if (ranks_) ranks_->note_unsharded(document, opened.format.keys_are_text);
    return document;
  }

  // These return only if all ranks have come as far.
  void agree() {
    if (ranks_) ranks_->collective().agree();
  }
  Tried merged(const Tried& own) {
    const auto require_any = [](const Tried& all) {
      if (!all.loads_any)
        fail(Code::missing,
             "nothing in it matches, so the load would change nothing; compare its names with "
             "`optstate inspect`");
    };
    if (ranks_) return ranks_->merged(own, require_any);
    require_any(own);
    return own;
  }

  // An entry's own code may draw from the global generators, also while it is being undone.
  void undoing(Changes& changes, const std::function<void()>& action) const {
    const auto& remember = run_.front_end.remember_generators;
    const std::function<void()> put_back = remember ? remember() : [] {};
    try {
      action();
    } catch (...) {
      try {
        changes.undo_and_rethrow();
      } catch (...) {
        finishing_first(put_back);
        throw;
      }
    }
  }

  void overwrite_and_repeat(Changes& changes) {
    naming_action("", [&] {
      const Uninterruptible to_its_end;
      load_->require_intact(load_->transfer.overwrite());
      // A signal may cut an entry's code short, which then starts again.
      for (int attempts = 100; attempts > 0 && !finishing_first([&] { changes.repeat(); });)
        --attempts;
    });
    is_applied_ = true;
    finishing_first([&] { agree(); });
  }

  void past_undoing(const std::function<void()>& action) const {
    try {
      action();
    } catch (const Error& error) {
      if (error.code() == Code::partly_loaded || !load_->changes_early()) throw;
      Problems problems = error.problems();
      problems.insert(
          problems.begin(),
          {.code = Code::partly_loaded,
           .message = "the file verified, but copying it failed: live tensors are partly "
                      "overwritten, so load again before training"});
      throw Error("", std::move(problems));
    }
  }

  void finish() {
    for (const Planned& entry : load_->planned) {
      finishing_first([] { poll_interruption_now(); });
      entry.member->participant->finish(load_->report);
    }
  }

  std::filesystem::path path_;
  Run run_;
  Selection selection_;
  LoadOptions options_;  // With ranks, its renames are cleared once they have been applied.
  ProgressWatch watch_;
  bool is_applied_ = false;
  std::optional<DistributedLoad> ranks_;
  Pairings entries_;
  std::optional<Load> load_;
};

}  // namespace

std::string cost_of(const LoadReport& report) {
  return size_text(report.bytes_copied + report.bytes_mapped) + " in " +
         seconds_text(report.seconds);
}

LoadReport load_document(const std::string& action, const std::function<Document()>& open, Run run,
                         Selection selection, const LoadOptions& options) {
  return Driver(std::move(run), selection, options).load(action, [&] {
    return Opened{.document = open()};
  });
}

LoadReport load_file(const std::filesystem::path& path, Run run, Selection selection,
                     const LoadOptions& options) {
  return Driver(std::move(run), selection, options, path).load("cannot load " + path.string(), [&] {
    if (options.step) fail(Code::usage, "only a CheckpointDirectory's resume takes a step");
    const Location source(path, options.storage);
    require_possible(options.mode, source);
    return open_checkpoint(source);
  });
}

}  // namespace optstate::detail
