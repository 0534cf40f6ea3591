#include <ATen/core/grad_mode.h>
#include <ATen/ops/aminmax.h>
#include <ATen/ops/index_select.h>

#include <algorithm>

#include "schema/carry.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

class Rows {
 public:
  Rows(const at::Tensor& sources, std::int64_t old_count, at::Device device)
      : taken_(sources.to(device, at::kLong)) {
    if (taken_.numel() == 0) return;
    const auto [least, most] = at::aminmax(taken_);
    const auto [low, high] = std::pair(least.item<std::int64_t>(), most.item<std::int64_t>());
    if (low < -1 || high >= old_count)
      fail(Code::usage, "sources has ", low < -1 ? low : high, ", but the old parameter has ",
           old_count, " rows, and only -1 means a fresh one");
    if (low >= 0) return;
    fresh_ = taken_.lt(0).nonzero().squeeze(1);
    taken_ = taken_.clamp_min(0);
  }

  at::Tensor gather(const Follower& follower, const at::Tensor& param) const {
    const auto& old = follower.tensor.as<at::Tensor>();
    const std::int64_t dim = std::ranges::max_element(follower.dims) - follower.dims.begin();
    at::Tensor next = follower.allocate(param, old.device());
    if (old.size(dim) > 0 && next.is_contiguous())
      at::index_select_out(next, old, dim, taken_.to(old.device()));
    if (old.size(dim) > 0 && !next.is_contiguous())
      next.copy_(old.index_select(dim, taken_.to(old.device())));
    if (!fresh_.defined()) return next;
    const at::Tensor fresh = fresh_.to(old.device());
    if (const auto* source = follower.fresh().get_if<at::Tensor>())
      return next.index_copy_(dim, fresh, source->index_select(dim, fresh_).to(next.options()));
    return next.index_fill_(dim, fresh, to_real(follower.fill));
  }

 private:
  at::Tensor taken_;
  at::Tensor fresh_;  // Undefined if there are none.
};

void require_fit(const at::Tensor& old, const at::Tensor& next, const at::Tensor& sources,
                 std::int64_t dim) {
  if (!next.is_leaf()) fail(Code::usage, "the new parameter is not a leaf tensor; detach it");
  if (next.scalar_type() != old.scalar_type() || next.device() != old.device())
    fail(Code::wrong_dtype, "the new parameter must have the old one's dtype and device");
  if (sources.dim() != 1 ||
      (sources.numel() > 0 && !c10::isIntegralType(sources.scalar_type(), /*includeBool=*/false)))
    fail(Code::usage,
         "sources must be one row of integers; for a mask, pass mask.nonzero().flatten()");
  c10::DimVector expected(old.sizes());
  expected[dim] = sources.numel();
  if (next.sizes() != at::IntArrayRef(expected))
    raise(mismatch(Code::wrong_shape, {}, "the new parameter has shape", shape_text(next.sizes()),
                   shape_text(expected)));
}

}  // namespace

Map gathered_state(Map state, const Schema& schema, const Map& global, const Map& options,
                   const std::string& name, const at::Tensor& old_param,
                   const at::Tensor& new_param, const at::Tensor& sources, std::int64_t dim) {
  const at::NoGradGuard no_grad;
  if (!new_param.defined() || !sources.defined()) fail(Code::usage, "a tensor is undefined");
  if (dim < -old_param.dim() || dim >= old_param.dim())
    fail(Code::usage, "it has no dimension ", dim);
  if (dim < 0) dim += old_param.dim();
  require_fit(old_param, new_param, sources, dim);
  const Rows rows(sources, old_param.size(dim), old_param.device());
  state = carried_state(std::move(state),
                        {schema, global, options, name, old_param.sizes(), new_param, dim},
                        [&](const Follower& follower) { return rows.gather(follower, new_param); });
  Findings findings;
  Validator validator(schema, global, &options, {.allow_pending = true}, findings);
  validator.add_group(options);
  validator.state({name, 0, 0, info_of(new_param)}, state);
  if (!findings.problems.empty()) throw Error("", std::move(findings.problems));
  return state;
}

}  // namespace optstate::detail
