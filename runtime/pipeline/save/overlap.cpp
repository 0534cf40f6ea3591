#include "pipeline/save/overlap.hpp"

#include <c10/core/StreamGuard.h>
#include <c10/util/flat_hash_map.h>

#include "device/copy.hpp"
#include "device/device_sums.hpp"
#include "device/streams.hpp"
#include "device/write_barrier.hpp"
#include "optstate/save_handle.hpp"
#include "pipeline/save/detach.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

// Enough to fill a bus, and few beside the trainer's own threads and those of other ranks.
constexpr int kOverlappedDeviceThreads = 4;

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

// CPU memory that cannot be resized is shared with NumPy or the like, whose writes nobody sees.
bool can_be_guarded(const at::Tensor& tensor) {
  return is_plain_dense(tensor) && tensor.numel() > 0 && !tensor.is_inference() &&
         !is_lazy(tensor) &&
         (tensor.is_cpu() ? tensor.storage().resizable() : tensor.is_non_overlapping_and_dense());
}

class Overlap {
 public:
  Overlap(Document document, const std::vector<Member>& members, const WorkOptions& work)
      : document_(std::move(document)) {
    const ska::flat_hash_set<const void*> steady = steady_tensors(document_, members);
    Streams streams;
    replace_tensors(document_, [&](const Value& value) -> Value {
      const auto& live = value.as<at::Tensor>();
      if (steady.count(identity_of(value)) == 0 || !can_be_guarded(live)) return value;
      // An alias keeps this memory even if the live tensor is pointed at another.
      const c10::TensorImpl& impl = *live.unsafeGetTensorImpl();
      const at::Tensor& alias =
          aliases_.emplace_back(impl.shallow_copy_and_detach(impl.version_counter(), false));
      versions_.emplace(alias.unsafeGetTensorImpl(), alias._version());
      streams.watch(alias);
      return alias;
    });
    try {
      for (const c10::Stream& stream : streams.all()) sums_.emplace_back(aliases_, stream.device());
    } catch (const c10::OutOfMemoryError&) {
      // What cannot be checked later is copied now.
      sums_.clear();
      versions_.clear();
      aliases_.clear();
    }
    early_copies_ = detach_tensors(
        document_, work, [](std::size_t size) { return std::make_shared<Mapping>(size); },
        [&](const Value& tensor) { return versions_.count(identity_of(tensor)) > 0; });
    streams_ = streams.branches();
    barrier_.emplace(aliases_);
  }

  double copy(const Detach& detach, WorkOptions work) noexcept {
    if (!streams_.empty() && work.max_threads == 0) work.max_threads = kOverlappedDeviceThreads;
    try {
      WriteBarrier::passing([&] {
        const c10::MultiStreamGuard guard(streams_);
        write_ = detach(document_, work);
        require_unchanged();
      });
    } catch (...) {
      failure_ = std::current_exception();
    }
    // First, since a tensor's last owner may need Python's GIL, and a writer may be holding that.
    const double waited = barrier_->lift();
    sums_.clear();
    aliases_.clear();
    document_ = {};
    return waited;
  }

  void write(const WorkOptions& work) const {
    if (failure_) std::rethrow_exception(failure_);
    write_(work);
  }

 private:
  // For writes that passed the barrier. Compiled code on the CPU still counts its own.
  void require_unchanged() {
    for (const DeviceSums& sums : sums_) {
      for (const std::size_t i : sums.changed()) versions_[aliases_[i].unsafeGetTensorImpl()] = -1;
    }
    Problems changes;
    for (const auto& [name, entry] : document_) {
      visit_tensors(entry, [&, &name = name](const Trail& trail, const Value& tensor) {
        const auto found = versions_.find(identity_of(tensor));
        if (found == versions_.end() || found->second == tensor.as<at::Tensor>()._version()) return;
        changes.push_back({.code = Code::usage,
                           .path = trail.path(),
                           .message = "was changed while it was being copied",
                           .entry = name});
      });
    }
    if (changes.empty()) return;
    throw Error("", std::move(changes),
                "a replayed graph or a compiled kernel does not wait for an overlapped copy; save "
                "without overlap, or wait for the save first");
  }

  Document document_;
  std::vector<at::Tensor> aliases_;
  ska::flat_hash_map<const void*, std::int64_t> versions_;
  std::vector<DeviceSums> sums_;
  std::shared_ptr<Mapping> early_copies_;
  std::vector<c10::Stream> streams_;
  Write write_;
  std::exception_ptr failure_;
  std::optional<WriteBarrier> barrier_;
};

}  // namespace

SaveSteps overlapped(Document document, const std::vector<Member>& members, const WorkOptions& work,
                     Detach detach) {
  const auto save = std::make_shared<Overlap>(std::move(document), members, work);
  return {[save, work, detach = std::move(detach)] { return save->copy(detach, work); },
          [save](const WorkOptions& later) { save->write(later); }};
}

void finish_overlapped_copies() { wait_for_write_barriers(); }

}  // namespace optstate::detail
