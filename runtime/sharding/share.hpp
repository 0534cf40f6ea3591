// One rank's side of a sharded save.
#pragma once

#include <string>
#include <vector>

#include "formats/sharded/index.hpp"
#include "optstate/options.hpp"
#include "sharding/live_tensor.hpp"
#include "sharding/messages.hpp"

namespace optstate::detail {

struct HeldEntry {
  std::string name;
  Split split;
  /// Of a tree, only the leaves that are shards.
  std::vector<LiveTensor> tensors;
  std::optional<MeshRank> per{};
};

/// Cuts what a rank holds into units, and names them by their numbers.
class Share {
 public:
  /// `held` describes each of the document's entries.
  Share(Document document, const std::vector<HeldEntry>& held, Mesh mesh = {});

  /// As in an Offer.
  std::string layout() const;
  std::string options() const;
  std::string entry_names() const;
  const Mesh& mesh() const { return mesh_; }

  Numbers fingerprints(const Numbers& units, int max_threads) const;
  /// The rank's file: all but those `shared` units that are not `written`.
  Document document(const Numbers& shared, const Numbers& written) const;

 private:
  struct Unit {
    std::size_t entry;
    std::string name;  // Local. Not set for the rest of an entry.
    std::optional<LiveTensor> tensor;
  };

  void add_units(std::size_t entry, const HeldEntry& held);
  void copy_unit(const Unit& unit, Entry& into) const;
  /// Empty unless the entry is split by parameters.
  const StateTable& table_at(std::size_t entry) const;
  Entry empty_like(std::size_t entry) const;
  const Document::value_type& entry_at(std::size_t entry) const;

  Document document_;
  std::vector<Split> splits_;
  std::vector<Numbers> pers_;
  std::vector<Unit> units_;
  Mesh mesh_;
};

}  // namespace optstate::detail
