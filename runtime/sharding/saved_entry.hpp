// An entry of any checkpoint, sharded or not, from which a rank takes what it needs.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include "formats/registry.hpp"
#include "formats/sharded/index.hpp"
#include "optstate/error.hpp"
#include "optstate/schema.hpp"
#include "storage/location.hpp"
#include "storage/posix/file.hpp"

namespace optstate::detail {

/// A sharded checkpoint. It opens each rank's file when that is first needed.
class ShardedSource {
 public:
  explicit ShardedSource(const Opened& opened);

  const Index& index() const { return index_; }
  bool is_open(int rank) const { return files_.contains(rank); }
  const Entry& entry_in(int rank, const std::string& name);

 private:
  Location directory_;
  Index index_;
  std::shared_ptr<OpenFiles> pool_ = std::make_shared<OpenFiles>();
  std::map<int, Document> files_;
};

class SavedEntry {
 public:
  /// `source` must outlive it.
  SavedEntry(ShardedSource& source, const std::string& name);
  /// An entry of an unsharded file, in which each item is one whole part.
  SavedEntry(Entry whole, Split split);

  const IndexEntry& index() const { return *index_; }
  int rank_count() const;

  /// Throws Error if the part is not in its file. A module's tensor is the one value in `state`.
  ParamState read(const std::string& name, const Item& item, const SavedPart& part) const;
  /// The entry that holds a part of `index().rest`.
  const Entry& file_of(const SavedPart& part) const;

  /// The part that has that saving rank's value of an unsharded item. Null if it had none.
  const SavedPart* part_of(const Item& item, int rank) const;

  /// For an entry that is one value or a tree: whether ranks saved different ones, and the one of
  /// that rank, with any shards joined.
  bool differs_by_rank() const;
  std::optional<Value> value_of(int rank) const;
  /// A tree's, as `rank` saved it, or else the first.
  Value outline(int rank) const;

  /// For an optimizer: the schema that its files carry, or empty.
  std::string schema_bytes() const;

  /// The class of a module's dict, which has its versions: as `rank` saved it, or else the first.
  std::shared_ptr<const Object> module_class(int rank) const;

  /// The state of `box` in a tensor of `shape`. Throws Error where it cannot be had soundly.
  ParamState read_box(const std::string& name, const Item& item, at::IntArrayRef shape,
                      const Box& box, const Schema* schema) const;

 private:
  ShardedSource* source_ = nullptr;
  std::string name_;
  Entry whole_;
  std::shared_ptr<const IndexEntry> index_;
};

/// Whether it is about a file, and so would fail every item alike.
inline bool stops_all_items(const Error& error) {
  return error.code() <= Code::limit || error.code() == Code::busy;
}

/// The value in what SavedEntry gives for a module's tensor.
inline const Value& module_value(const ParamState& state) { return state.state.begin()->second; }

}  // namespace optstate::detail
