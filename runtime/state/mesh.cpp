#include "state/mesh.hpp"

#include <algorithm>

#include "state/failure.hpp"

namespace optstate::detail {
namespace {

bool has_dims_of(const Mesh& mesh, const Mesh& other) {
  return std::ranges::all_of(other,
                             [&](const MeshDim& dim) { return std::ranges::count(mesh, dim) > 0; });
}

}  // namespace

void add_dims(Mesh& mesh, const Mesh& more) {
  for (const MeshDim& dim : more) {
    if (dim.size > 1 && std::ranges::count(mesh, dim) == 0) mesh.push_back(dim);
  }
  std::ranges::stable_sort(mesh, std::greater(), &MeshDim::stride);
}

bool is_same_mesh(const Mesh& saved, const Mesh& live, int rank_count) {
  // Ranks that shard nothing are replicas, along one dimension.
  if (saved.empty() && !live.empty()) return live.size() == 1 && live.front().size == rank_count;
  return has_dims_of(saved, live) || has_dims_of(live, saved);
}

std::string mesh_text(const Mesh& mesh, int rank_count) {
  std::vector<std::string> dims;
  for (const MeshDim& dim : mesh)
    dims.push_back(c10::str(dim.name, dim.name.empty() ? "" : "=", dim.size));
  return counted(rank_count, "rank") + (dims.empty() ? "" : " (" + c10::Join(" x ", dims) + ")");
}

}  // namespace optstate::detail
