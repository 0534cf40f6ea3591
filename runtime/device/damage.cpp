#include "device/damage.hpp"

#include "device/transfer.hpp"
#include "state/pieces.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

bool is_hit(const StoredTensor& stored, const Damage& damage) {
  if (stored.sparse)
    return is_hit(*stored.sparse->indices, damage) || is_hit(*stored.sparse->values, damage);
  if (stored.pieces) {
    return std::ranges::any_of(*stored.pieces,
                               [&](const Piece& piece) { return is_hit(*piece.open(), damage); });
  }
  return stored.payload.get() == damage.payload && stored.offset < damage.block.end() &&
         damage.block.offset < stored.offset + stored.byte_span() && stored.byte_span() > 0;
}

}  // namespace

Problems name_damage(const std::vector<Damage>& damage, const LabelledEntries& sources) {
  // Small tensors share a checksum, so one flipped bit puts all its neighbours in doubt.
  constexpr std::size_t kMostNamedBlocks = 64;
  Problems problems;
  for (const Damage& block : damage) {
    Path path;
    std::string entry_label;
    std::size_t hits = 0;
    for (const auto& [label, entry] : sources) {
      if (problems.size() >= kMostNamedBlocks) break;
      const TensorVisitor name_first = [&, &label = label](const Trail& trail,
                                                           const Value& tensor) {
        if (!tensor.is<Stored>() || !is_hit(*tensor.as<Stored>(), block) || hits++ > 0) return;
        path = trail.path();
        entry_label = label;
      };
      visit_tensors(*entry, name_first);
    }
    const std::string neighbours =
        hits > 1 ? c10::str("(or one of the ", hits - 1, " after it)") : "";
    Problem& problem =
        problems.emplace_back(damage_problem(block, hits == 0 ? "the payload" : neighbours));
    problem.path = std::move(path);
    problem.entry = entry_label;
  }
  return problems;
}

bool finish_reading(Transfer& transfer, const Document& document,
                    std::span<const RuledTensor> ruled) {
  for (const RuledTensor& each : ruled) transfer.check(each);
  const std::vector<Damage> damage = transfer.read();
  LabelledEntries entries;
  for (const auto& [name, entry] : document) entries.emplace_back(name, &entry);
  if (!damage.empty()) throw Error("", name_damage(damage, entries));
  return transfer.all_verified();
}

}  // namespace optstate::detail
