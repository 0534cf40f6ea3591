#include "pipeline/save/save.hpp"

#include <cmath>
#include <set>

#include "device/scalars.hpp"
#include "device/streams.hpp"
#include "device/value_checks.hpp"
#include "formats/dcp/dcp_leaves.hpp"
#include "formats/layouts/python_layout.hpp"
#include "formats/layouts/select.hpp"
#include "formats/native/manifest.hpp"
#include "formats/registry.hpp"
#include "optstate/detail/access.hpp"
#include "pipeline/attributes.hpp"
#include "pipeline/entry_keys.hpp"
#include "pipeline/save/background_save.hpp"
#include "pipeline/save/detach.hpp"
#include "pipeline/save/health_scope.hpp"
#include "pipeline/save/kept_plan.hpp"
#include "pipeline/save/overlap.hpp"
#include "pipeline/save/snapshot_memory.hpp"
#include "pipeline/saved_devices.hpp"
#include "pipeline/saved_views.hpp"
#include "pipeline/whole/contradictions.hpp"
#include "pipeline/whole/parts.hpp"
#include "pipeline/whole/processes.hpp"
#include "sharding/leaves.hpp"
#include "sharding/sharded_save.hpp"
#include "state/interruption.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

namespace fs = std::filesystem;

// Null if no schema has rules on values.
std::shared_ptr<const ValueChecks> take_value_checks(Document& document) {
  const auto checks = std::make_shared<ValueChecks>();
  for (auto& [name, entry] : document) {
    auto* const state = std::get_if<StateTable>(&entry);
    if (state == nullptr) continue;
    for (RuledTensor& ruled : std::exchange(state->ruled_tensors, {})) {
      if (document.size() > 1) ruled.entry = name;
      checks->add_live(std::move(ruled));
    }
  }
  checks->require_unbroken();
  return checks->empty() ? nullptr : checks;
}

// After this, the document's tensors are no longer all the live ones.
void settle_devices(Document& document, const std::vector<Member>& members, bool has_ranks) {
  for (const Member& member : members) {
    Entry& entry = document.at(member.name);
    if (keeps_views(member.about.role)) record_views(entry);
    if (member.about.role == Role::state)
      record_devices(std::get<Value>(entry), /*with_index=*/!has_ranks);
  }
  bring_scalars_to_host([&](const TensorReplacer& replace) {
    for (auto& [name, entry] : document) {
      const auto* const state = std::get_if<StateTable>(&entry);
      if (state == nullptr || state->has_device_params) replace_tensors(entry, replace);
    }
  });
}

// A shard that is no leaf of its own would pass for this rank's own value.
std::vector<LiveTensor> shards_among_leaves(const Member& member, const Value& tree,
                                            const Ranks& ranks) {
  const bool is_cut = member.split() == Split::by_leaf;
  const NamedTensors leaves = is_cut ? tensors_among(leaves_of(tree)) : NamedTensors();
  std::vector<LiveTensor> shards;
  std::multiset<const void*> found;
  for (const auto& [name, tensor] : leaves.items) {
    if (!Access::shards(ranks).contains(tensor.unsafeGetTensorImpl())) continue;
    shards.push_back(live_leaf(name, tensor, &ranks));
    found.insert(tensor.unsafeGetTensorImpl());
  }
  visit_tensors(tree, {}, [&](const Trail& trail, const Value& tensor) {
    const void* const identity = tensor.as<at::Tensor>().unsafeGetTensorImpl();
    if (!Access::shards(ranks).contains(identity) || found.extract(identity)) return;
    raise({.code = Code::unsupported,
           .path = trail.path(),
           .message = is_cut ? "is a shard in a place that has no name of its own"
                             : "is a shard, in an entry that belongs to one rank",
           .entry = member.name});
  });
  return shards;
}

std::vector<HeldEntry> describe_held(const std::vector<Member>& members, const Document& document,
                                     const Ranks& ranks) {
  std::vector<HeldEntry> held;
  for (const Member& member : members) {
    const Split split = member.split();
    if (split == Split::by_leaf || split == Split::not_at_all) {
      const auto& tree = std::get<Value>(document.at(member.name));
      held.push_back(
          {member.name, split, shards_among_leaves(member, tree, ranks), member.own_options().per});
    } else {
      held.push_back({member.name, split, live_tensors(member.about.tensors(), &ranks)});
    }
  }
  return held;
}

void require_room_for_labels(const Format& format, const SaveOptions& options) {
  if (options.score && !format.holds_labels)
    fail(Code::unsupported,
         "only optstate's own format holds a score; leave it out, or save as .optstate");
  if (options.compress && !format.holds_labels)
    fail(Code::unsupported,
         "only optstate's own format can be compressed; leave compress out, or save as .optstate");
}

enum class When : std::uint8_t { now, later };

// `make_writer` detaches the tensors if the save is for later.
SaveSteps steps_for(Document document, const std::vector<Member>& members,
                    const SaveOptions& options, When when, const Detach& make_writer) {
  const WorkOptions copying{.max_threads = options.max_threads,
                            .checks = take_value_checks(document)};
  settle_devices(document, members, options.ranks != nullptr);
  if (when == When::later && options.overlap)
    return overlapped(std::move(document), members, copying, make_writer);
  Write write = make_writer(std::move(document), copying);
  if (when == When::later) return {.write = std::move(write)};
  return {.write = [write = std::move(write), copying](const WorkOptions& work) {
    write({work.max_threads, work.progress, copying.checks});
  }};
}

SaveSteps prepare_sharded(const Location& target, Run& run, const SaveOptions& options, When when,
                          const SaveHooks& hooks) {
  const auto collective = std::make_shared<Collective>(
      options.ranks, Call{when == When::now ? "save" : "save_async", target.path().filename()});
  SaveSteps steps;
  collective->guard([&] {
    // Lightning names its sharded checkpoints' directories in this way too.
    const fs::path name = target.path().extension() == ".ckpt" ? fs::path() : target.path();
    const Format format = format_for(name, options.format).value_or(Format::native);
    if (format != Format::native && options.format != FileFormat::dcp)
      fail(Code::usage, "a sharded checkpoint is a directory; convert it to get this format");
    require_room_for_labels(format, options);
    const auto dcp_keys =
        format == Format::native ? std::nullopt : std::optional(keys_of(run.members));
    Document document = capture_all(run, options);
    const Detach make_writer = [=, held = describe_held(run.members, document, *options.ranks),
                                mesh = run.mesh(), health = HealthScope(document, run)](
                                   Document own, const WorkOptions& copying) -> Write {
      const std::shared_ptr<Mapping> memory =
          when == When::later ? detach_tensors(own, copying, snapshot_memory) : nullptr;
      const auto where =
          std::make_shared<const ShardedTarget>(ShardedTarget{target,
                                                              options.allow_replica_drift,
                                                              {.score = options.score,
                                                               .watched = health.tensors_in(own),
                                                               .is_compressed = options.compress},
                                                              hooks,
                                                              dcp_keys});
      return [where, collective, memory,
              share = std::make_shared<const Share>(std::move(own), held, mesh)](
                 const WorkOptions& work) { save_sharded(*where, *share, *collective, work); };
    };
    // Ranks agree, or one would throw from this call and the others from a later one. Steps wait
    // for an overlapped copy, so no wait for a rank may come between its start and its thread.
    if (when == When::later && options.overlap) collective->agree();
    steps = steps_for(std::move(document), run.members, options, when, make_writer);
    if (when == When::later && !options.overlap) collective->agree();
  });
  steps.write = [collective, write = std::move(steps.write)](const WorkOptions& work) {
    collective->guard([&] { write(work); });
  };
  return steps;
}

SaveSteps prepare_single(const Location& target, Run& run, const SaveOptions& options, When when,
                         const SaveHooks& hooks) {
  const Format format = format_for(target.path(), options.format).value_or(Format::native);
  if (!target.path().has_filename() && !format.is_directory())
    fail(Code::io, "the path names no file");
  require_room_for_labels(format, options);
  require_sole_saver(target, run);
  Document document = capture_all(run, options);
  const Detach make_writer = [=, score = options.score, compress = options.compress,
                              keys = keys_of(run.members), kept = run.kept_plan,
                              health = HealthScope(document, run)](
                                 Document own, const WorkOptions& copying) -> Write {
    Labels labels{.score = score, .is_compressed = compress};
    if (format != Format::native) {
      own = placed_at_keys(std::move(own), keys,
                           format.option == FileFormat::dcp ? dcp_root : root_of);
    } else if (kept) {
      labels.plan = std::make_shared<FilePlan>(kept->plan_for(std::exchange(own, {}), health));
    } else {
      labels.watched = health.tensors_in(own);
    }
    Write write = when == When::later
                      ? detached_writer(format, target, std::move(own), labels, copying)
                      : writer_for(format, target, std::move(own), std::move(labels));
    return [write = std::move(write), hooks, folder = target.parent()](const WorkOptions& work) {
      if (folder.traits().is_cheap_to_ask && !folder.is_directory()) folder.make_directory();
      if (hooks.starting) hooks.starting();
      write(work);
      if (hooks.committed) hooks.committed();
    };
  };
  record_saver(document, run);
  return steps_for(std::move(document), run.members, options, when, make_writer);
}

// Ranks may be threads of one process, and must not wait for each other here.
std::string queue_of(const Location& target, const SaveOptions& options) {
  return (options.ranks ? target / std::to_string(options.ranks->rank()) : target).identity();
}

struct Prepared {
  std::unique_ptr<SaveTicket> ticket;
  /// Waits for the turn by itself, and completes the report.
  Write write;
  std::shared_ptr<SaveReport> report = std::make_shared<SaveReport>();
};

// A directory's record and a node's replicas are no part of the checkpoint.
template <class... Arguments>
std::function<void(Arguments...)> uncounted(const std::function<void(Arguments...)>& hook) {
  if (!hook) return {};
  return [hook](Arguments... arguments) { bytes_written_by([&] { hook(arguments...); }); };
}

Prepared prepare(const fs::path& path, Run& run, SaveOptions options, When when,
                 const SaveHooks& hooks) {
  const std::string action = "cannot save " + path.string();
  Prepared prepared;
  Location target;
  naming_action(action, [&] {
    options.ranks = run.begin(options.ranks);
    check_together(options.ranks, [&] {
      if (options.overlap && when == When::now)
        fail(Code::usage, "overlap is for save_async(), since save() waits for the whole save");
      if (path.empty()) fail(Code::io, "the path names no file");
      // Absolute now, since the working directory may change before the save's turn comes.
      target = Location(path, options.storage).absolute();
      if (ChangingState::is_under_way())
        fail(Code::busy,
             "it was called from inside a load, which has changed only part of the state; save "
             "once the load has returned");
      // A progress callback may be what saves, and that must not end the save that it reports on.
      const bool may_be_overtaken = !options.progress && !options.ranks;
      prepared.ticket = std::make_unique<SaveTicket>(queue_of(target, options), may_be_overtaken);
    });
    SaveSteps steps = (options.ranks ? prepare_sharded : prepare_single)(
        target, run, options, when,
        {uncounted(hooks.starting), uncounted(hooks.committed), uncounted(hooks.spread),
         uncounted(hooks.finished)});
    prepared.write = [action, path, steps = std::move(steps), &ticket = *prepared.ticket,
                      report = prepared.report, since_call = run.since_call,
                      log = run.front_end.log](const WorkOptions& work) {
      if (steps.copy) report->seconds_blocked += steps.copy();
      ticket.wait();
      naming_action(action, [&] { report->bytes = bytes_written_by([&] { steps.write(work); }); });
      report->seconds = since_call.seconds();
      report->seconds_blocked = std::min(report->seconds_blocked, report->seconds);
      if (log) log(c10::str("saved ", escaped(path.string()), ": ", *report));
    };
  });
  return prepared;
}

void write_now(const Prepared& prepared, const WorkOptions& work) {
  struct Superseded {};
  prepared.report->seconds_blocked = HUGE_VAL;  // The write caps it at its own seconds.
  const StopCheck check = [&](Activity) {
    if (prepared.ticket->is_superseded()) throw Superseded();
  };
  try {
    interruptibly(check, [&] { prepared.write(work); });
  } catch (const Superseded&) {  // NOLINT(bugprone-empty-catch): the path has a newer checkpoint.
  }
  prepared.ticket->succeeded();
}

// An earlier failure must not cost this checkpoint, which may be the last before a preemption.
SaveHandle save_then_report(const fs::path& path, Run& run, const SaveOptions& options, When when,
                            const SaveHooks& hooks) {
  SaveHandle handle;
  ProgressWatch watch(options.progress);
  interruptibly(watch.check(), [&] {
    Prepared prepared = prepare(path, run, options, when, hooks);
    if (prepared.ticket->is_superseded()) return;
    if (when == When::later && !prepared.ticket->overtakes() && !has_unreported_failures()) {
      prepared.ticket->hand_over();
      prepared.report->seconds_blocked = run.since_call.seconds();
      handle = write_in_background(std::move(prepared.write), std::move(prepared.ticket), options,
                                   prepared.report);
      return;
    }
    write_now(prepared, {options.max_threads, watch.progress()});
    if (prepared.report->seconds > 0) handle = finished_save(prepared.report);
    if (Problems earlier = take_unreported_failures(); !earlier.empty())
      throw Error(path.string() + " was saved", std::move(earlier));
  });
  return handle;
}

}  // namespace

Document capture_all(Run& run, const SaveOptions& options) {
  const std::vector<Member>& members = run.members;
  const bool is_collective = options.ranks != nullptr && options.ranks->size() > 1;
  Document document;
  Problems problems;
  for (const Member& member : members) {
    collect_problems(members.size() > 1 ? member.name : "", problems, [&] {
      run.keeping_generators(member, [&] {
        document.insert(member.name, joined_capture(member, [&](const Member& part) {
                          Entry entry = part.participant->capture(options);
                          record_attributes(entry, part, is_collective);
                          return entry;
                        }));
      });
    });
    run.pass_on_warnings(member);
  }
  std::erase_if(run.members, [&](const Member& member) {
    const Entry* const entry = member.is_implicit ? document.find(member.name) : nullptr;
    return entry != nullptr && std::get<Value>(*entry).as<Map>().empty() &&
           document.erase(member.name);
  });
  if (problems.empty()) problems = contradictions_among(members);
  if (!problems.empty()) throw Error("", std::move(problems));
  wait_if_any_is_pinned([&](const TensorVisitor& visit) { visit_tensors(document, visit); });
  return document;
}

SaveReport save_file(const fs::path& path, Run run, const SaveOptions& options,
                     const SaveHooks& hooks) {
  return save_then_report(path, run, options, When::now, hooks).wait();
}

SaveHandle save_file_async(const fs::path& path, Run run, const SaveOptions& options,
                           const SaveHooks& hooks) {
  return save_then_report(path, run, options, When::later, hooks);
}

}  // namespace optstate::detail
