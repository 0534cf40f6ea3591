// A file holds each tensor's own elements. An entry records which of its tensors are views of
// another one of them, so that a write through either still reaches both after a load.
#pragma once

#include <functional>
#include <unordered_map>
#include <vector>

#include "pipeline/participant.hpp"
#include "state/tensor_info.hpp"

namespace optstate::detail {

/// A module's tensors are filled in place, and its keys must all be its own.
inline bool keeps_views(Role role) { return role == Role::state || role == Role::optimizer; }

/// Adds a record to an entry that holds such views.
void record_views(Entry& entry);

/// The views among the saved tensors of one entry.
class SavedViews {
 public:
  /// Replaces stored tensors with their values, on one device.
  using Read = std::function<void(std::vector<Value>&)>;

  /// Removes that record. Without one it finds the views that share bytes in the file, as
  /// torch.save() leaves them. Returns whether there are any.
  bool take_from(Entry& entry);

  bool has(const Value& source) const { return find(source) != nullptr; }
  /// For one that it has. The first call for a base or one of its views reads them all. No value
  /// ever changes: a view that differs from its base stays apart.
  at::Tensor restored(const Value& source, const Read& read);

  /// For one that it has, and that will be copied into `live`. If that is a view, its base and the
  /// other views must stay where they are too, so they are forgotten.
  void keep_live(const Value& source, const at::Tensor& live);
  /// The part of such a live base in which a restored view belongs, or else an undefined tensor.
  at::Tensor part_of_live_base(const Value& source) const;

 private:
  struct View {
    Value source;
    std::int64_t offset = 0;  // In bytes, from the base.
    Dims strides{};
  };
  struct Family {
    std::vector<View> members;  // The base is the first.
    std::vector<Value> tensors{};
    at::Tensor live_base{};
  };
  struct Place {
    std::size_t family;
    std::size_t member;
  };

  const Place* find(const Value& source) const;
  void add(const Value& base, View view);

  std::vector<Family> families_;
  std::unordered_multimap<std::uint64_t, Place> by_address_;
};

}  // namespace optstate::detail
