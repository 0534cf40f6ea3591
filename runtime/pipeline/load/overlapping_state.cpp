#include "pipeline/load/overlapping_state.hpp"

#include <algorithm>

#include "device/copy.hpp"
#include "schema/carry.hpp"
#include "state/pieces.hpp"

namespace optstate::detail {

std::optional<c10::DimVector> saved_shape_of(const StateTable& saved, std::size_t row,
                                             const SchemaRules& rules, const at::Tensor& param,
                                             const Load& load) {
  if (const auto& shape = saved.layout(row).shape) return c10::DimVector(*shape);
  if (const c10::DimVector* shape = load.resizes.saved_shape_of(param)) return *shape;
  const Cells cells = saved.cells(row);
  std::optional<TensorInfo> largest;
  for (std::size_t i = 0; i < cells.size(); ++i) {
    const std::optional<TensorInfo> info = info_of(cells.value(i));
    const auto has_own_shape = [&](const FieldRules& field) {
      return field.shape && field.is_stored_at(cells.key(i));
    };
    if (info && info->ndim() == param.dim() &&
        std::ranges::none_of(rules.state.fields, has_own_shape) &&
        (!largest || info->numel() > largest->numel()))
      largest = info;
  }
  return largest ? std::optional(c10::DimVector(largest->shape)) : std::nullopt;
}

Map overlapping_state(Map saved, at::IntArrayRef saved_shape, const LiveOptimizer::Param& param,
                      const Schema& schema, const Map& global, const Map& options, Load& load) {
  const at::Tensor& live = param.tensor;
  const std::string& name = param.names.front();
  c10::DimVector dims;
  if (!load.attempt(Trail(name), [&] { overlap_of(saved_shape, live.sizes()); })) return {};
  for (std::int64_t dim = 0; dim < live.dim(); ++dim) {
    if (saved_shape[dim] != live.size(dim)) dims.push_back(dim);
  }
  load.note(
      {.path = {name},
       .message = "was saved with shape " + shape_text(saved_shape) +
                  ", so its state is loaded where the two shapes overlap, and the rest is fresh"});
  return carried_state(
      std::move(saved), {schema, global, options, name, saved_shape, live, dims},
      [&](const Follower& follower) {
        at::Tensor next = follower.allocate(live, load.wants_data() ? at::kCPU : at::kMeta);
        if (!load.wants_data()) return next;
        const Box box = overlap_of(info_of(follower.tensor)->shape, next.sizes());
        if (box.numel() < next.numel())
          follower.fresh().is<at::Tensor>() ? next.copy_(live) : next.fill_(to_real(follower.fill));
        if (box.numel() == 0) return next;
        Value part = window(follower.tensor, box);
        load.read_now(LoadMode::map, [&](const auto& read) { part = read(part); });
        copy_whole(view_of(next, box), part.as<at::Tensor>());
        return next;
      });
}

}  // namespace optstate::detail
