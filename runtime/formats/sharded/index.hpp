// Which rank's file holds what. docs/internals/format.md describes how the manifest stores it.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "state/box.hpp"
#include "state/document.hpp"
#include "state/mesh.hpp"

namespace optstate::detail {

struct SavedPart {
  int rank;
  Box box;  // Has no dimensions unless the item is sharded.
};

/// A parameter's state, a module's tensor, or anything else that is read as a unit.
struct Item {
  std::vector<std::string> aliases{};
  /// Set if it is sharded; the parts then tile it. Otherwise it has one part, or one per rank.
  std::optional<c10::DimVector> shape{};
  /// Never empty. Items that are cut alike share the list.
  std::shared_ptr<const std::vector<SavedPart>> parts{};

  /// Whether the ranks held different values, and each wrote its own.
  bool is_per_rank() const { return !shape && parts->size() > 1; }
};

enum class Split : std::uint8_t {
  by_param,
  by_tensor,
  not_at_all,
  not_at_all_optimizer,  // Its state runs across parameters, as that of LBFGS does.
  by_leaf,               // A tree, whose leaves are stored as a module's tensors are.
};

/// Whether the ranks' files hold it as a Map of values by name.
inline bool is_by_name(Split split) { return split == Split::by_tensor || split == Split::by_leaf; }

inline bool is_tree(Split split) { return split == Split::by_leaf || split == Split::not_at_all; }

inline bool is_optimizer(Split split) {
  return split == Split::by_param || split == Split::not_at_all_optimizer;
}

/// The mesh of an entry that has one value for each of its ranks.
struct PerRanks {
  std::int64_t size = 0;
  /// By saving rank: which of those it was, or -1.
  std::vector<std::int64_t> places{};
};

struct IndexEntry {
  Split split = Split::not_at_all;
  /// For by_param: the kind, the version and the groups of all ranks.
  StateDict outline{};
  Dict<Item> items{};
  /// The entry itself if it is not split; else optimizer-wide state, where there is any.
  std::optional<Item> rest{};
  /// With this, a rank whose value equals that of the first in its place has no part.
  std::optional<PerRanks> per{};
};

struct Index {
  /// Part of each rank file's name, so a new save never touches the files of the old one.
  std::string id{};
  /// Each rank file's header checksum.
  std::vector<std::int64_t> checksums{};
  Dict<IndexEntry> entries{};
  /// Older files do not say.
  std::optional<Mesh> mesh{};
};

inline constexpr const char* kIndexEntry = "optstate.sharded";

/// An item's parts, as the manifest stores them.
struct PartList {
  /// `place` is the box's offsets and then its sizes.
  void add(std::int64_t rank, std::span<const std::int64_t> place);

  std::string bytes{};
  c10::SmallVector<std::int64_t, 9> last{};
};

class IndexWriter {
 public:
  /// Returns it for add_entry(). `parts` are a PartList's bytes.
  Value add_item(const std::vector<std::string>& aliases,
                 const std::optional<c10::DimVector>& shape, std::string parts);
  void add_entry(const std::string& name, Split split, const StateDict& outline, Map items,
                 Value rest, const std::optional<PerRanks>& per = {});
  Document finish(const std::string& id, const std::vector<std::int64_t>& checksums) &&;

  Mesh mesh{};

 private:
  Map entries_;
  List partitions_;
  Dict<std::size_t> known_;
};

/// Without decoding the rest.
std::string id_of_document(const Document& document);
int rank_count_of_document(const Document& document);
/// Checks all that later code relies on, but for what lies in the ranks' files.
Index index_of_document(const Document& document);

}  // namespace optstate::detail
