#include "pipeline/save/kept_plan.hpp"

#include <algorithm>
#include <cstring>

#include "formats/native/manifest.hpp"
#include "formats/native/outline.hpp"
#include "pipeline/save/health_scope.hpp"

namespace optstate::detail {

/// A plan without its tensors, and what it was made from.
struct KeptPlan::Blank {
  Blank(const FilePlan& made, Outline outline, Origins from, HealthScope health)
      : words(std::move(outline.words)),
        scope(std::move(health)),
        plan{made.manifest, {.extents = {}, .chunks = made.payload.chunks}, made.health},
        places(std::move(from.places)),
        item_of_extent(std::move(from.of_extents)) {
    plan.payload.extents.reserve(made.payload.extents.size());
    for (const Extent& extent : made.payload.extents)
      plan.payload.extents.push_back({extent.offset, extent.size, {}, extent.strides});
  }

  /// Uses up the document's tensors, since counting references would visit each twice more.
  FilePlan filled_from(const Outline& outline) const {
    FilePlan filled = plan;
    for (const Origins::Place& place : places) {
      const Outline::Item& item = outline.items[place.value];
      char* const bytes = filled.manifest.data() + (filled.manifest.size() - place.from_end);
      if (const std::string* characters = characters_of(*item.value)) {
        std::ranges::copy(*characters, bytes);
      } else {
        std::memcpy(bytes, &item.bits, sizeof item.bits);
      }
    }
    auto next = item_of_extent.begin();
    for (Extent& extent : filled.payload.extents) {
      const Outline::Item& item = outline.items[*next++];
      Value& tensor = const_cast<Value&>(*item.value);
      extent.source = item.is_shared ? Value(tensor) : Value(std::move(tensor));
    }
    return filled;
  }

  BulkVector<std::int64_t> words;
  HealthScope scope;
  FilePlan plan;
  std::vector<Origins::Place> places;
  std::vector<std::uint32_t> item_of_extent;
};

// NOLINTNEXTLINE(performance-unnecessary-value-param): its tensors are moved out.
FilePlan KeptPlan::plan_for(Document document, const HealthScope& health) {
  Outline outline(document);
  std::unique_lock lock(mutex_);
  std::shared_ptr<const Blank> blank = last_;
  lock.unlock();
  if (blank && outline.is_complete && blank->words == outline.words && blank->scope == health) {
    ++reuses_;
    return blank->filled_from(outline);
  }
  Origins origins;
  origins.values.reserve(outline.items.size());
  FilePlan plan = plan_file(document, health.tensors_in(document), &origins);
  if (!outline.is_complete ||
      !std::ranges::equal(origins.values, outline.items, {}, {}, &Outline::Item::value))
    return plan;
  blank = std::make_shared<Blank>(plan, std::move(outline), std::move(origins), health);
  lock.lock();
  last_.swap(blank);
  lock.unlock();
  return plan;
}

}  // namespace optstate::detail
