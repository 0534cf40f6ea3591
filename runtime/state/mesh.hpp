// How a job's ranks are arranged, as far as its sharded tensors show.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace optstate::detail {

struct MeshDim {
  std::string name{};
  std::int64_t size = 1;
  std::int64_t stride = 1;  // Between the ranks of two neighbours.
  bool operator==(const MeshDim&) const = default;
  static auto fields(auto& m) { return std::tie(m.name, m.size, m.stride); }
};

/// The dimensions that have more than one rank, outermost first.
using Mesh = std::vector<MeshDim>;

void add_dims(Mesh& mesh, const Mesh& more);

/// For equally many ranks: whether each has the same place in both. Either may show only some of
/// its dimensions, since a load need not have all the entries of the save.
bool is_same_mesh(const Mesh& saved, const Mesh& live, int rank_count);

/// "4 ranks (dp=2 x tp=2)"
std::string mesh_text(const Mesh& mesh, int rank_count);

}  // namespace optstate::detail
