// A trainer saves the same layout again and again, so a Checkpoint keeps the plan of its last file.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "state/document.hpp"

namespace optstate::detail {

struct FilePlan;
class HealthScope;

/// It holds no tensor. Thread-safe.
class KeptPlan {
 public:
  /// The plan that a fresh save would make: the last one if the document's outline is the same,
  /// with this document's numbers, strings and tensors in it.
  FilePlan plan_for(Document document, const HealthScope& health);

  /// How often the last one has served.
  std::size_t reuses() const { return reuses_; }

 private:
  struct Blank;

  std::mutex mutex_;
  std::shared_ptr<const Blank> last_;
  std::atomic<std::size_t> reuses_ = 0;
};

}  // namespace optstate::detail
