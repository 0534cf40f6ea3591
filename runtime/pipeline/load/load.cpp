// The one load driver. Driver::run() is the whole of a load, from top to bottom.
#include "pipeline/load/load.hpp"

#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "formats/layouts/select.hpp"
#include "formats/registry.hpp"
#include "optstate/save_handle.hpp"
#include "pipeline/load/distributed_load.hpp"
#include "pipeline/load/staging.hpp"
#include "pipeline/load/unmatched.hpp"
#include "state/interruption.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

Expected expected_of(const std::vector<Pairing>& pairs) {
  Expected expected;
  const TensorVisitor count = [&](const Trail&, const Value& tensor) { expected.add(tensor); };
  for (const Pairing& pair : pairs) visit_tensors(pair.saved, count);
  return expected;
}

// Returns whether `action` ran to its end. If it was interrupted, the load's end throws that.
bool finishing_first(const std::function<void()>& action) {
  try {
    action();
    return true;
  } catch (const Interrupted&) {
    put_off_interruption();
    return false;
  }
}

class Driver {
 public:
  Driver(const std::vector<Member>& members, Selection selection, const LoadOptions& options,
         std::filesystem::path path = {})
      : path_(std::move(path)),
        members_(members),
        selection_(selection),
        options_(options),
        own_options_(options),
        watch_(options.progress) {}

  LoadReport load(const std::string& action, const std::function<Opened()>& open) {
    // Tensors made in inference mode could never be trained.
    const c10::InferenceMode training(false);
    const at::NoGradGuard no_grad;
    own_options_.progress = watch_.progress();
    const StopCheck check = [&, by_progress = watch_.check()](Activity activity) {
      if (!is_applied_) by_progress(activity);
    };
    interruptibly(check, [&] {
      naming_action(action, [&] {
        if (options_.ranks == nullptr) return run(open());
        ranks_.emplace(path_, options_).collective().guard([&] { run(open()); });
      });
      // What a hook throws is the caller's own, and no failure to load.
      for (std::size_t i = 0; i < load_->hooks.size() && !options_.dry_run; ++i) {
        finishing_first([] { poll_interruption_now(); });
        load_->hooks[i](load_->report);
      }
    });
    return std::move(load_->report);
  }

 private:
  void run(Opened opened) {
    const Format format = opened.format;
    std::vector<Member> loading = members_;
    std::erase_if(loading, [](const Member& member) { return !member.loads; });
    entries_ = pair_entries(selected(std::move(opened)), loading, selection_, options_);
    std::vector<LoadReport::Renamed> renamed;
    if (ranks_) {
      renamed = ranks_->localize(entries_.pairs, entries_.unexpected);
      own_options_.renames.clear();
    }
    Load& load = load_.emplace(own_options_, members_, expected_of(entries_.pairs));
    load.keys_may_be_text = format.keys_are_text;
    load.report = {.renamed = std::move(renamed), .dry_run = options_.dry_run};
    load.add(std::move(entries_.problems));

    load.resizes.read_policies(members_, load);
    if (load.resizes.are_possible())
      std::ranges::stable_partition(entries_.pairs, [](const Pairing& pair) {
        return pair.participant->schema() == nullptr;
      });

    // Each renames, matches, validates and places its entry. Nothing live changes.
    for (Pairing& pair : entries_.pairs) load.stage(pair.label, *pair.participant, pair.saved);
    report_unmatched_entries(entries_.missing, entries_.unexpected, load);
    load.require_no_problems();
    if (options_.dry_run) return agree();

    load.require_intact(load.transfer.read());
    finish_overlapped_copies();
    const ChangingState changing;
    apply_and_confirm_trials();
    overwrite_live_tensors();
    [&]() noexcept {
      for (const Commit& commit : load.commits) commit();
    }();

    load.report.bytes_mapped = load.transfer.bytes_mapped();
    load.report.bytes_copied = load.transfer.bytes_copied();
    load.report.payload_verified =
        options_.verify_payload && load.early_reads_verified && load.transfer.all_verified();
  }

  Document selected(Opened opened) {
    if (opened.format == Format::sharded) {
      if (!ranks_) ranks_.emplace(path_, options_);
      return ranks_->select_sharded(opened);
    }
    Document document = select(std::move(opened.document), options_.key);
    if (ranks_) ranks_->note_unsharded(document);
    return document;
  }

  // Returns only if all ranks have come as far.
  void agree() {
    if (ranks_) ranks_->collective().agree();
  }

  void apply_and_confirm_trials() {
    std::size_t begun = 0;
    try {
      while (begun < load_->trials.size()) load_->trials[begun++].apply();
      for (const Trial& trial : load_->trials) trial.confirm();
      agree();
    } catch (...) {
      Problems problems;
      // An undo that a signal cuts short starts again.
      for (std::size_t attempts = begun + 100; begun > 0 && attempts > 0; --attempts) {
        if (finishing_first([&] { collect_problems("", problems, load_->trials[begun - 1].undo); }))
          --begun;
      }
      if (problems.empty()) throw;
      for (Problem& problem : problems) problem.code = Code::partly_loaded;
      collect_problems("", problems, [] { throw; });
      throw Error("", std::move(problems));
    }
  }

  void overwrite_live_tensors() {
    try {
      naming_action("", [&] {
        const Uninterruptible to_its_end;
        load_->require_intact(load_->transfer.overwrite());
      });
      is_applied_ = true;
      finishing_first([&] { agree(); });
    } catch (const Error& error) {
      if (error.code() == Code::partly_loaded ||
          (load_->trials.empty() && !load_->transfer.overwrites_any()))
        throw;
      Problems problems = error.problems();
      problems.insert(
          problems.begin(),
          {.code = Code::partly_loaded,
           .message = "the file verified, but copying it failed: live tensors are partly "
                      "overwritten, so load again before training"});
      throw Error("", std::move(problems));
    }
  }

  std::filesystem::path path_;
  const std::vector<Member>& members_;
  Selection selection_;
  const LoadOptions& options_;
  LoadOptions own_options_;  // With ranks, the renames have been applied before an entry is staged.
  ProgressWatch watch_;
  bool is_applied_ = false;
  std::optional<DistributedLoad> ranks_;
  Pairings entries_;
  std::optional<Load> load_;
};

}  // namespace

LoadReport load_document(const std::string& action, const std::function<Document()>& open,
                         const std::vector<Member>& members, Selection selection,
                         const LoadOptions& options) {
  return Driver(members, selection, options).load(action, [&] {
    return Opened{.document = open()};
  });
}

LoadReport load_file(const std::filesystem::path& path, const std::vector<Member>& members,
                     Selection selection, const LoadOptions& options) {
  return Driver(members, selection, options, path).load("cannot load " + path.string(), [&] {
    if (options.step) fail(Code::usage, "only a CheckpointDirectory's resume takes a step");
    const Location source(path, options.storage);
    require_possible(options.mode, source);
    return open_checkpoint(source);
  });
}

}  // namespace optstate::detail
