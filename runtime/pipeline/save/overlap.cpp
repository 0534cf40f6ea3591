#include "pipeline/save/overlap.hpp"

#include <c10/core/StreamGuard.h>
#include <c10/util/flat_hash_map.h>

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "device/streams.hpp"
#include "optstate/save_handle.hpp"
#include "pipeline/save/detach.hpp"
#include "state/interruption.hpp"
#include "state/per_process.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

class Overlap;

// The mutex also guards each listed save's `has_copied`, and what end_watch() changes.
struct WatchedSaves {
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<Overlap*> all;
  std::atomic<bool> has_any = false;
};

const void* identity_of(const Value& tensor) {
  return tensor.as<at::Tensor>().unsafeGetTensorImpl();
}

// Those that change only in a step, which waits.
ska::flat_hash_set<const void*> steady_tensors(const Document& document,
                                               const std::vector<Member>& members) {
  ska::flat_hash_set<const void*> steady;
  const TensorVisitor add = [&](const Trail&, const Value& tensor) {
    steady.insert(identity_of(tensor));
  };
  for (const Member& member : members) {
    if (member.about.role != Role::optimizer) continue;
    std::vector<at::Tensor> params;
    const auto waits = [&](const Member& part) {
      const std::size_t earlier = params.size();
      std::ranges::move(part.participant->hold_steady(), std::back_inserter(params));
      return params.size() > earlier;
    };
    if (!std::ranges::all_of(member.each(), waits)) continue;
    for (const at::Tensor& param : params) add({}, param);
    const auto& state = std::get<StateTable>(document.at(member.name));
    for (std::size_t row = 0; row < state.size(); ++row) {
      const Cells cells = state.cells(row);
      for (std::size_t i = 0; i < cells.size(); ++i) visit_tensors(cells.value(i), {}, add);
    }
  }
  if (steady.empty()) return steady;
  for (const Member& member : members) {
    if (member.about.role != Role::module) continue;
    for (const Member& part : member.each()) {
      for (const at::Tensor& param : part.participant->hold_steady()) add({}, param);
    }
  }
  return steady;
}

class Overlap {
 public:
  Overlap(Document document, const std::vector<Member>& members, const WorkOptions& work)
      : document_(std::move(document)) {
    const ska::flat_hash_set<const void*> steady = steady_tensors(document_, members);
    Streams streams;
    replace_tensors(document_, [&](const Value& value) -> Value {
      const auto& live = value.as<at::Tensor>();
      if (steady.count(identity_of(value)) == 0 || !is_plain_dense(live) || live.is_inference())
        return value;
      // An alias keeps this memory even if the live tensor is pointed at another.
      const c10::TensorImpl& impl = *live.unsafeGetTensorImpl();
      at::Tensor alias(impl.shallow_copy_and_detach(impl.version_counter(), false));
      versions_.emplace(alias.unsafeGetTensorImpl(), impl.version_counter().current_version());
      streams.watch(alias);
      return alias;
    });
    early_copies_ = detach_tensors(
        document_, work, [](std::size_t size) { return std::make_shared<Mapping>(size); },
        [&](const Value& tensor) { return versions_.count(identity_of(tensor)) > 0; });
    streams_ = streams.branches();
    const std::scoped_lock lock(saves_.mutex);
    saves_.all.push_back(this);
    saves_.has_any = true;
  }
  Overlap(const Overlap&) = delete;
  Overlap& operator=(const Overlap&) = delete;

  ~Overlap() {
    const std::scoped_lock lock(saves_.mutex);
    leave_list();
  }

  void copy(const Detach& detach, const WorkOptions& work) noexcept {
    try {
      const c10::MultiStreamGuard guard(streams_);
      write_ = detach(document_, work);
    } catch (...) {
      failure_ = std::current_exception();
    }
    const std::scoped_lock lock(saves_.mutex);
    has_copied = true;
    saves_.changed.notify_all();
  }

  void write(const WorkOptions& work) {
    if (failure_) std::rethrow_exception(failure_);
    // A version rises only after its change, so the check comes as late as it can.
    write_({work.max_threads, [&](std::uint64_t done, std::uint64_t total) {
              const bool goes_on = !work.progress || work.progress(done, total);
              if (done == total) require_unchanged();
              return goes_on;
            }});
  }

  // Needs the mutex. The caller drops the result without it, since a tensor's last owner may need
  // Python's GIL.
  Document end_watch() {
    if (!leave_list()) return {};
    for (const auto& [name, entry] : document_) {
      visit_tensors(entry, [&, &name = name](const Trail& trail, const Value& tensor) {
        const auto found = versions_.find(identity_of(tensor));
        if (found == versions_.end() || found->second == tensor.as<at::Tensor>()._version()) return;
        changes_.push_back({.code = Code::usage,
                            .path = trail.path(),
                            .message = "was changed before the next step",
                            .entry = name});
      });
    }
    return std::move(document_);
  }

  bool has_copied = false;

 private:
  bool leave_list() {
    const bool was_listed = std::erase(saves_.all, this) > 0;
    saves_.has_any = !saves_.all.empty();
    saves_.changed.notify_all();
    return was_listed;
  }

  void require_unchanged() {
    std::unique_lock lock(saves_.mutex);
    const Document aliases = end_watch();
    lock.unlock();
    if (changes_.empty()) return;
    throw Error("", changes_,
                "with overlap, only an optimizer's step may change weights and state; save "
                "without overlap, or wait for the save first");
  }

  WatchedSaves& saves_ = per_process<WatchedSaves>();
  Document document_;
  ska::flat_hash_map<const void*, std::int64_t> versions_;
  std::shared_ptr<Mapping> early_copies_;
  std::vector<c10::Stream> streams_;
  Write write_;
  std::exception_ptr failure_;
  Problems changes_;
};

}  // namespace

SaveSteps overlapped(Document document, const std::vector<Member>& members, const WorkOptions& work,
                     Detach detach) {
  const auto save = std::make_shared<Overlap>(std::move(document), members, work);
  return {[save, work, detach = std::move(detach)] { save->copy(detach, work); },
          [save](const WorkOptions& later) { save->write(later); }};
}

void finish_overlapped_copies() {
  auto& saves = per_process<WatchedSaves>();
  while (saves.has_any) {
    std::unique_lock lock(saves.mutex);
    const auto can_go_on = [&] { return saves.all.empty() || saves.all.front()->has_copied; };
    saves.changed.wait_for(lock, std::chrono::milliseconds(50), can_go_on);
    const Document aliases =
        can_go_on() && !saves.all.empty() ? saves.all.front()->end_watch() : Document();
    lock.unlock();
    poll_interruption(Activity::waiting);
  }
}

}  // namespace optstate::detail
