#include "pipeline/entries/unshared_tensors.hpp"

#include <unordered_map>
#include <unordered_set>

#include "state/walk.hpp"

namespace optstate::detail {
namespace {

class Refiller {
 public:
  Refiller(const Value& saved, const StatePlan& plan, Load& load) : load_(load) {
    for (const at::Tensor& tensor : plan.unshared) {
      if (is_plain_dense(tensor) && tensor.nbytes() >= kLargeTensorBytes &&
          tensor.is_non_overlapping_and_dense())
        unshared_.insert(tensor.unsafeGetTensorImpl());
    }
    visit_tensors(saved, {}, [&](const Trail&, const Value& tensor) {
      if (tensor.is<Stored>() && !info_of(tensor)->sparse) ++uses_[address_of(tensor)];
    });
  }

  // Only through plain containers: a class's own code would see a tensor before it is filled.
  void walk(Value& saved, const Value& live, const Trail& trail) {
    Map* const entries = saved.get_if<Map>();
    if (saved.is<Stored>() && live.is<at::Tensor>()) {
      refill(saved, live.as<at::Tensor>(), trail);
    } else if (entries != nullptr && live.is<Map>() && is_plain(*entries)) {
      for (auto& [key, item] : *entries) {
        if (const Value* own = live.as<Map>().find(key)) walk(item, *own, trail / key);
      }
    } else if (items_of(saved) != nullptr && items_of(live) != nullptr) {
      for (std::size_t i = 0; i < std::min(items_of(saved)->size(), items_of(live)->size()); ++i)
        walk(to_items(saved)[i], (*items_of(live))[i], trail / i);
    }
  }

 private:
  static bool is_plain(const Map& entries) {
    return !entries.subclass || entries.subclass->module == "collections";
  }

  // Tensors that were saved as one stay one, so they are new.
  void refill(Value& saved, const at::Tensor& live, const Trail& trail) {
    if (!unshared_.contains(live.unsafeGetTensorImpl()) || info_of(saved)->sparse ||
        uses_[address_of(saved)] > 1 || is_remote(saved) || load_.views.has(saved))
      return;
    const at::Tensor placed =
        load_.place(saved, {.device = load_.home_of(saved), .live = live}, trail);
    if (placed.defined()) saved = placed;
  }

  Load& load_;
  std::unordered_set<const void*> unshared_;
  std::unordered_map<std::uint64_t, int> uses_;
};

}  // namespace

void fill_unshared_tensors(Value& saved, const StatePlan& plan, Load& load) {
  if (!plan.unshared.empty() && fills_live_tensors(load.options.mode))
    Refiller(saved, plan, load).walk(saved, plan.live.value(), {});
}

}  // namespace optstate::detail
