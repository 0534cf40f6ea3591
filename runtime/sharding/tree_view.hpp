// An entry that was saved leaf by leaf, as the tree that one rank is to load.
#pragma once

#include <set>

#include "sharding/loader.hpp"

namespace optstate::detail {

/// A rank gets the tree that it saved, whatever its object holds now. Only where tensors have moved
/// between the ranks, as a pipeline's layers do, does each take the leaves that its object has.
class TreeView {
 public:
  /// The run's shards, with their names where they have any. They show how to lay out a shard that
  /// the object has yet to make.
  using Models = std::function<NamedTensors()>;

  /// Opens no file. All is borrowed, and `ranks` may be null. With `is_part`, the tree is known to
  /// be this rank's part of a whole, and so always goes by the object's leaves.
  TreeView(const SavedEntry& saved, Loader& loader, const Ranks* ranks, Models models,
           bool is_part);

  /// These two are as LocalView's.
  std::vector<std::int64_t> claims() const;
  Value take(const std::vector<std::int64_t>& unclaimed);

 private:
  struct Leaf {
    Value value;
    LiveTensor tensor;
  };

  void find_leaves(const Value& live, const std::string& name);
  bool have_tensors_moved(const Dict<bool>& in_outline) const;
  void report_left_over(const std::string& name);
  /// Either may be null. Nothing if this rank takes nothing there.
  std::optional<Value> build(const Value* outline, const Value* live, const std::string& name,
                             bool is_needed);
  std::optional<Value> read_leaf(const std::string& name);
  at::Tensor model_for(const std::string& name, const Item& item);

  const SavedEntry& saved_;
  Loader& loader_;
  const Ranks* ranks_;
  Models get_models_;
  std::optional<NamedTensors> models_;
  std::set<std::string> branches_{""};
  Dict<Leaf> live_;
  std::set<std::string> unclaimed_;
  bool is_by_name_;
  Problems problems_;
};

}  // namespace optstate::detail
