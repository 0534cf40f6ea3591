#include "pipeline/entries/shared_tensors.hpp"

#include <algorithm>

#include "state/walk.hpp"

namespace optstate::detail {
namespace {

void fill(const Value& saved, const at::Tensor& live, bool is_whole_held, const Trail& trail,
          Load& load) {
  const TensorInfo info = *info_of(saved);
  if (info.sparse || info.shape != live.sizes() || info.dtype != live.scalar_type()) {
    fail(info.dtype == live.scalar_type() ? Code::wrong_shape : Code::wrong_dtype,
         "shares its memory with another tensor, and was saved as ", to_string(saved), kCloneCure);
  }
  if (!is_whole_held && !load.is_memory_held(live)) return require_unchanged(saved, live, load);
  load.place(saved, {.device = live.device(), .live = live, .keep_identity = true}, trail);
}

void find_copies(const Value& value, const Trail& trail, Load& load) {
  if (const std::vector<Value>* items = items_of(value)) {
    for (std::size_t i = 0; i < items->size(); ++i) find_copies((*items)[i], trail / i, load);
  } else if (const Map* map = value.get_if<Map>()) {
    for (const auto& [key, item] : *map) find_copies(item, trail / key, load);
  } else if (const auto* object = value.get_if<Object>()) {
    bool trains = false;
    visit_tensors(value, {}, [&](const Trail&, const Value& tensor) {
      trains = trains ||
               (tensor.as<at::Tensor>().requires_grad() && load.is_held(tensor.as<at::Tensor>()));
    });
    if (!trains) return;
    load.add(
        {.code = Code::unsupported,
         .path = trail.path(),
         .message = "is a " + object->name +
                    " that holds the run's parameters, of which a load could only make copies; "
                    "have state_dict() give its state in its place"});
  }
}

}  // namespace

void require_unchanged(const Value& saved, const at::Tensor& live, Load& load) {
  if (!load.wants_data()) return;
  Value data = saved;
  load.read_now(LoadMode::direct, [&](const TensorReplacer& read) { data = read(data); });
  if (data != Value(live))
    fail(Code::ambiguous,
         "is part of a tensor that no entry holds, so it can be neither filled nor "
         "replaced; add that tensor's module",
         kCloneCure);
}

void fill_shared_tensors(Value& saved, const StatePlan& plan, Load& load) {
  const auto memory_of = [](const at::Tensor& tensor) {
    return tensor.storage().unsafeGetStorageImpl();
  };
  std::set<const void*> shared;
  for (const at::Tensor& tensor : plan.shared) {
    if (is_plain_dense(tensor)) shared.insert(memory_of(tensor));
  }
  std::set<const void*> whole;  // The memory that one tensor of the entry covers.
  Dict<at::Tensor> by_path;
  visit_tensors(plan.live.value(), {}, [&](const Trail& trail, const Value& value) {
    const auto& live = value.as<at::Tensor>();
    if (!is_plain_dense(live) || live.numel() == 0 ||
        (!shared.contains(memory_of(live)) && !load.is_memory_held(live)))
      return;
    by_path.insert(to_string(trail.path()), live);
    if (live.nbytes() >= live.storage().nbytes()) whole.insert(memory_of(live));
  });
  if (by_path.empty()) return;
  std::deque<Value> results;
  visit_tensors(saved, {}, [&](const Trail& trail, const Value& tensor) {
    const bool is_shard =
        tensor.is<Stored>() && load.current().details->shards.contains(tensor.as<Stored>().get());
    const at::Tensor* const live = is_shard ? nullptr : by_path.find(to_string(trail.path()));
    if (live != nullptr)
      load.attempt(trail,
                   [&] { fill(tensor, *live, whole.contains(memory_of(*live)), trail, load); });
    results.push_back(live != nullptr ? Value(*live) : tensor);
  });
  auto next = results.begin();
  replace_tensors(saved, [&](const Value&) { return *next++; });
}

void require_no_copied_parameters(const Value& live, Load& load) { find_copies(live, {}, load); }

}  // namespace optstate::detail
