#include "pipeline/load/aliases.hpp"

#include "pipeline/entries/shared_tensors.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

bool have_same_values(Value a, Value b, Load& load) {
  if (same_source(a, b)) return true;
  if (!load.wants_data()) return false;
  load.read_now(LoadMode::direct, [&](const TensorReplacer& read) {
    a = read(a);
    b = read(b);
  });
  return a == b;
}

}  // namespace

Aliases::Aliases(const Value& states) {
  struct Known {
    const at::TensorBase* tensor = nullptr;
    std::size_t handles = 0;

    bool has_others() const { return tensor->use_count() > handles; }
  };
  std::unordered_map<const void*, Known> known;
  const auto count = [&](const at::TensorBase& tensor, std::size_t handles) {
    Known& entry = known[tensor.unsafeGetTensorImpl()];
    entry = {&tensor, entry.handles + handles};
    return entry.handles == handles;
  };
  visit_tensors(states, {}, [&](const Trail&, const Value& value) {
    const auto& tensor = value.as<at::Tensor>();
    // The object has one handle and its captured state another. A view has one of its base.
    if (is_plain_dense(tensor) && count(tensor, 2) && tensor.is_view()) count(tensor._base(), 1);
  });
  std::unordered_map<const void*, std::size_t> own_users;  // By storage.
  // NOLINTBEGIN(bugprone-nondeterministic-pointer-iteration-order): any order gives the same.
  for (const auto& [key, entry] : known) {
    if (!entry.has_others()) ++own_users[entry.tensor->storage().unsafeGetStorageImpl()];
  }
  for (const auto& [key, entry] : known) {
    const c10::Storage& storage = entry.tensor->storage();
    if (storage.use_count() > own_users[storage.unsafeGetStorageImpl()])
      shared_[key] = entry.has_others() ? Shared::handle : Shared::memory;
  }
  // NOLINTEND(bugprone-nondeterministic-pointer-iteration-order)
}

bool Aliases::must_fill(const at::Tensor& live, const Value& saved, Load& load) {
  const auto shared = shared_.find(live.unsafeGetTensorImpl());
  if (shared == shared_.end() || live.numel() == 0 || live.requires_grad() ||
      !live.is_non_overlapping_and_dense())
    return false;
  if (live.nbytes() < live.storage().nbytes() && !load.is_memory_held(live)) {
    if (shared->second == Shared::memory) return false;  // As a batch of a dataset is.
    if (live.is_view() && load.options.mode != LoadMode::in_place)
      require_unchanged(saved, live, load);
  }
  // Fields that start as one tensor may have parted by the time of the save.
  const auto [first, is_first] = sources_.emplace(live.const_data_ptr(), saved);
  return is_first || (!info_of(saved)->sparse && !info_of(first->second)->sparse &&
                      have_same_values(first->second, saved, load));
}

}  // namespace optstate::detail
