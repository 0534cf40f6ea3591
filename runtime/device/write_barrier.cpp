#include "device/write_barrier.hpp"

#include <ATen/core/function_schema.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>

#include "state/interruption.hpp"
#include "state/per_process.hpp"
#include "state/stopwatch.hpp"

namespace optstate::detail {
namespace {

struct Barriers {
  std::mutex mutex;
  std::condition_variable lifted;
  std::vector<const WriteBarrier*> all;
  std::atomic<bool> has_any = false;
  at::CallbackHandle watcher = 0;   // It slows every operator, so it is there only while needed.
  std::optional<Stopwatch> waited;  // Since a thread first had to wait.

  bool cover(const c10::IValue& value) const {
    if (value.isList())
      return std::ranges::any_of(value.toListRef(), [&](const auto& item) { return cover(item); });
    return value.isTensor() &&
           std::ranges::any_of(all, [&](const auto* one) { return one->covers(value.toTensor()); });
  }
};

thread_local int operators_under_way = 0;

bool may_write(const c10::FunctionSchema& schema, std::size_t argument) {
  // Tensor.numpy() calls this before it lends the memory. Inside another operator it only reads.
  if (schema.name() == "aten::resolve_conj") return operators_under_way == 1;
  // Collectives declare no writes.
  if (!schema.hasAnyAliasInfo()) return schema.name().ends_with('_');
  const c10::AliasInfo* const alias = schema.arguments().at(argument).alias_info();
  return alias != nullptr && alias->isWrite();
}

std::unique_ptr<at::ObserverContext> hold_back_writes(const at::RecordFunction& call) {
  ++operators_under_way;
  auto& barriers = per_process<Barriers>();
  const auto inputs = call.inputs();
  std::optional<c10::FunctionSchema> schema;
  std::unique_lock lock(barriers.mutex);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!barriers.cover(inputs[i])) continue;
    if (!schema) schema = call.operator_schema();
    if (!schema || !may_write(*schema, i)) continue;
    while (barriers.cover(inputs[i])) {
      if (!barriers.waited) barriers.waited.emplace();
      barriers.lifted.wait(lock);
    }
  }
  return nullptr;
}

void end_operator(const at::RecordFunction& /*call*/, at::ObserverContext* /*context*/) {
  --operators_under_way;
}

}  // namespace

WriteBarrier::WriteBarrier(std::span<const at::Tensor> tensors) {
  for (const at::Tensor& tensor : tensors)
    storages_.insert(tensor.storage().unsafeGetStorageImpl());
  auto& barriers = per_process<Barriers>();
  const std::scoped_lock lock(barriers.mutex);
  barriers.all.push_back(this);
  if (barriers.has_any.exchange(true)) return;
  barriers.watcher =
      at::addGlobalCallback(at::RecordFunctionCallback(hold_back_writes, end_operator)
                                .needsInputs(true)
                                .scopes({at::RecordScope::FUNCTION}));
}

double WriteBarrier::lift() {
  auto& barriers = per_process<Barriers>();
  const std::scoped_lock lock(barriers.mutex);
  if (std::erase(barriers.all, this) == 0) return 0;
  barriers.has_any = !barriers.all.empty();
  if (barriers.all.empty()) at::removeCallback(barriers.watcher);
  barriers.lifted.notify_all();
  const std::optional<Stopwatch> waited = std::exchange(barriers.waited, {});
  return waited ? waited->seconds() : 0;
}

bool WriteBarrier::covers(const at::Tensor& tensor) const {
  return tensor.defined() &&
         storages_.contains(tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
}

void WriteBarrier::passing(const std::function<void()>& copy) {
  const at::RecordFunctionGuard unwatched(false);
  copy();
}

void wait_for_write_barriers() {
  auto& barriers = per_process<Barriers>();
  while (barriers.has_any) {
    std::unique_lock lock(barriers.mutex);
    if (!barriers.waited && !barriers.all.empty()) barriers.waited.emplace();
    barriers.lifted.wait_for(lock, std::chrono::milliseconds(50),
                             [&] { return barriers.all.empty(); });
    lock.unlock();
    poll_interruption(Activity::waiting);
  }
}

}  // namespace optstate::detail
