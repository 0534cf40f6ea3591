#include "pipeline/load/resizes.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "expression/names.hpp"
#include "pipeline/load/pairing.hpp"
#include "pipeline/load/staging.hpp"
#include "state/pieces.hpp"

namespace optstate::detail {
namespace {

bool has_no_size(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && tensor.dim() == 1 &&
         tensor.numel() == 0;
}

void give_data(const at::Tensor& live, const at::Tensor& data, const at::Tensor& grad) {
  // Autograd remembers a parameter's shape while an old graph lives, until its dtype changes.
  if (live.requires_grad())
    live.set_data(at::empty(
        {0}, live.options().dtype(live.scalar_type() == at::kFloat ? at::kDouble : at::kFloat)));
  live.set_data(data);
  if (live.requires_grad()) live.mutable_grad() = grad;
}

}  // namespace

Box overlap_of(at::IntArrayRef saved, at::IntArrayRef live) {
  if (saved.size() != live.size())
    raise(mismatch(Code::wrong_shape, {}, "was saved with shape", shape_text(saved),
                   shape_text(live) + " or another of that rank"));
  Box box = Box::whole(live);
  for (std::size_t dim = 0; dim < live.size(); ++dim)
    box.sizes[dim] = std::min(saved[dim], live[dim]);
  return box;
}

void Resizes::read_policies(const std::vector<Member>& members, Load& load) {
  default_ = load.options.default_shape_policy;
  are_possible_ = default_ != OptionPolicy::require_equal;
  Dict<OptionPolicy> given = load.options.shape_policies;
  std::vector<std::string> known;
  for (const Member& member : members) {
    const LoadOptions own = options_for(member, load.options);
    const bool has_policies = !own.shape_policies.empty() || own.default_shape_policy != default_;
    are_possible_ = are_possible_ || has_policies;
    if (member.is_implicit || (!has_policies && member.about.role != Role::module)) continue;
    for (const auto& [name, policy] : own.shape_policies) given.insert(name, policy);
    const NamedTensors named = member.about.tensors();
    for (const auto& [name, tensor] : named.items) {
      are_possible_ = are_possible_ || has_no_size(tensor);
      if (!has_policies) continue;
      for (const std::string& key : {name, member.name + "/" + name}) {
        const OptionPolicy* const policy = own.shape_policies.find(known.emplace_back(key));
        if (policy != nullptr &&
            policies_.emplace(tensor.unsafeGetTensorImpl(), *policy).first->second != *policy)
          load.add({.code = Code::usage,
                    .path = {key},
                    .message = "has another shape policy under another of its names"});
      }
      if (own.default_shape_policy != default_)
        policies_.emplace(tensor.unsafeGetTensorImpl(), own.default_shape_policy);
    }
  }
  std::ranges::sort(known);
  for (const auto& [name, policy] : given) {
    if (std::ranges::binary_search(known, name)) continue;
    const std::string_view closest = expression::closest_name(name, known);
    load.add({.code = Code::usage,
              .message = c10::str("there is a shape policy for '", name, "', but no such tensor",
                                  closest.empty() ? "" : c10::str(" (there is '", closest, "')"))});
  }
}

OptionPolicy Resizes::policy_for(const at::Tensor& live) const {
  if (live.layout() != at::kStrided) return OptionPolicy::require_equal;
  const auto named = policies_.find(live.unsafeGetTensorImpl());
  if (named != policies_.end()) return named->second;
  return has_no_size(live) ? OptionPolicy::take_saved : default_;
}

void Resizes::stage(const Value& saved, const at::Tensor& live, const Trail& trail, Load& load,
                    bool leave_unfilled) {
  const TensorInfo info = *info_of(saved);
  const auto [known, is_new] =
      staged_.try_emplace(live.unsafeGetTensorImpl(), Resize{c10::DimVector(info.shape), saved});
  if (!is_new) {
    // A tied tensor comes under each of its names.
    if (same_source(known->second.source, saved) || load.options.dry_run ||
        Value(fetch_now(known->second.source, true, 0)) == Value(fetch_now(saved, true, 0)))
      return;
    fail(Code::ambiguous,
         "is tied to another tensor, but the two were saved with different values; untie them, or "
         "skip one");
  }
  const std::string from = shape_text(info.shape);
  if (policy_for(live) == OptionPolicy::keep_live) {
    const Box box = overlap_of(info.shape, live.sizes());
    load.note({.path = trail.path(),
               .message = "stays " + shape_text(live.sizes()) + ", and takes " + box_text(box) +
                          " of the saved " + from});
    if (!leave_unfilled && box.numel() > 0)
      load.place(window(saved, box),
                 {.device = live.device(), .live = view_of(live, box), .keep_identity = true},
                 trail);
    return;
  }
  load.note(
      {.path = trail.path(),
       .message = "takes the saved shape " + from + ", in place of " + shape_text(live.sizes())});
  at::Tensor& future = known->second.future;
  if (!leave_unfilled) future = load.place(saved, {live.device()}, trail);
  if (!future.defined())
    future =
        at::empty(info.shape, live.options().device(load.wants_data() ? live.device() : at::kMeta));
  known->second.live = live;
  load.has_entries_to_apply = true;
}

void Resizes::apply() {
  for (auto& [key, resize] : staged_) {
    if (!resize.live.defined()) continue;
    resize.old_data = resize.live.variable_data();
    if (resize.live.requires_grad()) resize.old_grad = resize.live.grad();
    give_data(resize.live, resize.future, {});
  }
}

void Resizes::undo() const {
  for (const auto& [key, resize] : staged_) {
    if (resize.old_data.defined()) give_data(resize.live, resize.old_data, resize.old_grad);
  }
}

const at::Tensor& Resizes::future_of(const at::Tensor& live) const {
  const auto found = staged_.find(live.unsafeGetTensorImpl());
  return found != staged_.end() && found->second.future.defined() ? found->second.future : live;
}

const c10::DimVector* Resizes::saved_shape_of(const at::Tensor& live) const {
  const auto found = staged_.find(live.unsafeGetTensorImpl());
  return found == staged_.end() ? nullptr : &found->second.saved_shape;
}

}  // namespace optstate::detail
