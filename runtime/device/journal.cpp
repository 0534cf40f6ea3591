#include "device/journal.hpp"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/function_schema.h>
#include <ATen/ops/empty.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "device/copy.hpp"
#include "state/failure.hpp"
#include "state/tensor_info.hpp"

namespace optstate::detail {
namespace {

struct Watch {
  Journal& journal;
  const std::function<void(const at::Tensor&)>& on_use;
  std::unordered_set<const void*> made{};                   // Storages.
  std::unordered_multimap<const void*, at::Tensor> kept{};  // By their first element.
};
thread_local Watch* current_watch = nullptr;

// A subclass has no memory of its own, and hands its parts to further operators.
bool has_elements(const c10::IValue& value) {
  if (!value.isTensor()) return false;
  const at::Tensor& tensor = value.toTensor();
  return tensor.defined() && !tensor.key_set().has(c10::DispatchKey::Python) &&
         is_plain_dense(tensor) && tensor.numel() > 0;
}

template <class Visit>
void for_each_plain_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) for_each_plain_tensor(item, visit);
  } else if (has_elements(value)) {
    visit(value.toTensor());
  }
}

void keep_once(const at::Tensor& tensor, Watch& watch) {
  const auto [first, last] = watch.kept.equal_range(tensor.const_data_ptr());
  if (watch.made.contains(tensor.storage().unsafeGetStorageImpl()) ||
      std::any_of(first, last, [&](const auto& kept) { return same_view(kept.second, tensor); }))
    return;
  watch.kept.emplace(tensor.const_data_ptr(), tensor.variable_data());
  watch.journal.keep(tensor);
}

std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& call) {
  if (current_watch == nullptr) return nullptr;  // Autograd's threads inherit only the callback.
  const at::RecordFunctionGuard unwatched(false);
  const std::optional<c10::FunctionSchema> schema = call.operator_schema();
  const auto inputs = call.inputs();
  // load_state_dict() copies a module's own tensors onto themselves, which does nothing.
  if (!schema || (schema->name() == "aten::copy_" && has_elements(inputs[0]) &&
                  has_elements(inputs[1]) && same_view(inputs[0].toTensor(), inputs[1].toTensor())))
    return nullptr;
  for (std::size_t i = 0; i < std::min(inputs.size(), schema->arguments().size()); ++i) {
    const c10::AliasInfo* const alias = schema->arguments()[i].alias_info();
    for_each_plain_tensor(inputs[i], [&](const at::Tensor& tensor) {
      current_watch->on_use(tensor);
      if (alias != nullptr && alias->isWrite()) keep_once(tensor, *current_watch);
    });
  }
  // Only an operator whose results alias nothing gets a context.
  if (schema->hasAnyAliasInfo()) return nullptr;
  struct Makes : at::ObserverContext {};
  return std::make_unique<Makes>();
}

void after_operator(const at::RecordFunction& call, at::ObserverContext* makes) {
  if (makes == nullptr) return;
  for (const c10::IValue& output : call.outputs()) {
    for_each_plain_tensor(output, [](const at::Tensor& tensor) {
      // An operator may hand back its argument, or a view, without declaring so.
      if (tensor.storage().use_count() == 1 && tensor.use_count() <= 2)
        current_watch->made.insert(tensor.storage().unsafeGetStorageImpl());
    });
  }
}

}  // namespace

void Journal::watch(const std::function<void()>& body,
                    const std::function<void(const at::Tensor&)>& on_use) {
  Watch watch{*this, on_use};
  Watch* const outer = std::exchange(current_watch, &watch);
  const at::RecordFunctionGuard enabled(true);
  const at::CallbackHandle handle =
      at::addThreadLocalCallback(at::RecordFunctionCallback(before_operator, after_operator)
                                     .needsInputs(true)
                                     .needsOutputs(true)
                                     .scopes({at::RecordScope::FUNCTION}));
  const auto stop = c10::make_scope_exit([&] {
    at::removeCallback(handle);
    current_watch = outer;
  });
  body();
}

void Journal::keep(const at::Tensor& tensor) {
  if (at::has_internal_overlap(tensor) == at::MemOverlap::Yes) return;  // It cannot be written to.
  // PyTorch swallows what a watcher throws.
  const bool was_complete = std::exchange(is_complete_, false);
  const at::Tensor values = at::empty(tensor.sizes(), tensor.scalar_type());
  copy_whole(values, tensor);
  copies_.push_back({tensor.variable_data(), values});
  is_complete_ = was_complete;
}

void Journal::restore() {
  for (; !copies_.empty(); copies_.pop_back())
    copy_whole(copies_.back().place, copies_.back().values);
  if (!is_complete_) fail(Code::io, "there was no memory for a copy of its old tensors");
}

}  // namespace optstate::detail
