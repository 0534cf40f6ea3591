#include "pipeline/whole/gradients.hpp"

#include <ATen/ops/zeros_like.h>

#include <algorithm>

#include "pipeline/load/staging.hpp"
#include "pipeline/whole/processes.hpp"
#include "schema/check_tensor.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

// The mark is a value of the gradient's version counter that no count of writes reaches. A table
// of addresses could not tell a new gradient from a freed one, and a weak reference makes
// Module.to() fail.
constexpr std::int64_t kUsedVersion = 1 << 30;
// For one that an earlier step has used too, so the program zeroes gradients and keeps them.
constexpr std::int64_t kReusedVersion = kUsedVersion + (1 << 29);

// In a gradient's place. A step passes over a parameter that has none, but not over zeros.
constexpr const char* kZeros = "zeros";

std::int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

void set_version(const at::Tensor& tensor, std::int64_t version) {
  if (!tensor.is_inference())
    c10::VariableVersion(tensor.unsafeGetTensorImpl()->version_counter()).set_version(version);
}

bool is_zero(const at::Tensor& tensor) {
  return !(tensor.is_sparse() ? tensor._values() : tensor).any().item<bool>();
}

class Gradients final : public Participant {
 public:
  Gradients(const Member& optimizer, const FrontEnd& front_end)
      : optimizer_(optimizer.about), front_end_(front_end) {}

  Description describe() override { return {.role = Role::implied, .tensors = optimizer_.tensors}; }

  Entry capture(const SaveOptions& /*options*/) override {
    Map gradients;
    if (!may_have_unused()) return gradients;
    bool are_zeros = true;
    for_each_param([&](const std::string& name, const at::Tensor& local, const at::Tensor& whole) {
      const at::Tensor& gradient = whole.grad();
      if (!gradient.defined() || version_of(gradient) == kUsedVersion) return;
      const at::Tensor part =
          whole.is_same(local) ? gradient : front_end_.local_of(gradient, whole);
      if (!part.defined() || !(part.is_sparse() || is_plain_dense(part))) {
        remarks_.warnings = {"the gradient of " + name + " is no plain tensor, and is not saved"};
        return;
      }
      const std::int64_t version = version_of(gradient);
      are_zeros =
          are_zeros &&
          (version == kReusedVersion ||
           ((version == kUsedVersion + 1 || version == kReusedVersion + 1) && is_zero(part)));
      if (version == kReusedVersion && part.is_sparse()) return;
      gradients.insert(name, version == kReusedVersion ? Value(kZeros) : Value(part.detach()));
    });
    if (!are_zeros) return gradients;
    Map zeros;
    for (const auto& [name, gradient] : gradients) {
      if (!gradient.is<at::Tensor>() || !gradient.as<at::Tensor>().is_sparse())
        zeros.insert(name, kZeros);
    }
    return zeros;
  }

  void plan(Entry& saved, Load& load) override {
    Map& gradients = std::get<Value>(saved).as<Map>();
    Problems collisions;  // The optimizer itself reports those, and any name that does not match.
    bool has_checked_origin = !load.origin.is_another_rank();
    apply_renames(gradients, load.renamer(), collisions);
    for_each_param([&](const std::string& name, const at::Tensor& local, const at::Tensor& whole) {
      const Value* const value = gradients.find(name);
      const std::optional<TensorInfo> info = value != nullptr ? info_of(*value) : std::nullopt;
      if (info && !std::exchange(has_checked_origin, true)) check_origin(load);
      if (value != nullptr && value->is<None>())
        load.warn(
            "each rank had its own gradients, which load only on as many ranks in the same mesh; "
            "the "
            "unfinished accumulation is dropped");
      if (info && info->shape == load.resizes.future_of(local).sizes()) {
        restore(*value, local, whole, Trail(name), load);
      } else if (value != nullptr && *value == Value(kZeros) && !must_stay(whole.grad(), load)) {
        give_zeros(local, whole, load);
      } else if (whole.grad().defined()) {
        drop(whole, load);
      }
    });
  }

  Remarks take_remarks() override { return std::exchange(remarks_, {}); }

 private:
  bool may_have_unused() const {
    if (!optimizer_.visit_params || !optimizer_.shards.empty()) return true;
    bool found = false;
    optimizer_.visit_params([&](const at::Tensor& param) {
      found = found || (param.is_leaf() && param.grad().defined() &&
                        version_of(param.grad()) != kUsedVersion);
    });
    return found;
  }

  template <class Visit>
  void for_each_param(const Visit& visit) const {
    const NamedTensors params = optimizer_.tensors();
    const void* last = nullptr;  // A tied one comes under each of its names in turn.
    for (const auto& [name, local] : params.items) {
      if (std::exchange(last, local.unsafeGetTensorImpl()) == local.unsafeGetTensorImpl()) continue;
      const auto shard = optimizer_.shards.find(last);
      const at::Tensor& whole = shard != optimizer_.shards.end() ? shard->second.whole : local;
      if (whole.is_leaf()) visit(name, local, whole);
    }
  }

  // Something else may write to such a gradient: a flat buffer, or a captured graph.
  static bool must_stay(const at::Tensor& gradient, const Load& load) {
    return gradient.defined() && !gradient.requires_grad() && is_plain_dense(gradient) &&
           (load.options.mode == LoadMode::in_place || gradient.storage().use_count() > 1);
  }

  static void drop(const at::Tensor& whole, Load& load) {
    load.commits.emplace_back([whole, stays = must_stay(whole.grad(), load)] {
      at::Tensor& gradient = whole.mutable_grad();
      if (!stays || !gradient.defined()) return gradient.reset();
      gradient.zero_();
      mark_gradient_as_used(whole);
    });
  }

  void give_zeros(const at::Tensor& local, const at::Tensor& whole, Load& load) const {
    if (!load.wants_data() || !is_plain_dense(local) ||
        load.resizes.future_of(local).sizes() != local.sizes())
      return drop(whole, load);
    const at::Tensor& live = whole.grad();
    const bool fits = live.defined() && !live.requires_grad() && !live.is_sparse();
    const at::Tensor zeros = fits ? live
                             : whole.is_same(local)
                                 ? at::zeros_like(local)
                                 : front_end_.shard_like(whole, at::zeros_like(local));
    const at::Tensor part = whole.is_same(local) ? zeros : front_end_.local_of(zeros, whole);
    load.commits.emplace_back([whole, zeros, part] {
      if (part.defined()) part.zero_();
      whole.mutable_grad() = zeros;
      set_version(zeros, kReusedVersion);
    });
  }

  void restore(Value saved, const at::Tensor& local, const at::Tensor& whole, const Trail& trail,
               Load& load) const {
    if (load.options.allow_casts && can_cast(info_of(saved)->dtype, local.scalar_type()))
      saved = cast(saved, local.scalar_type());
    const TensorInfo info = *info_of(saved);
    const at::Tensor& live = whole.grad();
    Target target{.device = local.device()};
    target.keep_identity = whole.is_same(local) && must_stay(live, load) && !info.sparse &&
                           live.scalar_type() == info.dtype && live.sizes() == info.shape;
    if (target.keep_identity) target.live = live;
    if (!info.sparse && local.sizes() == info.shape)
      target.strides = dense_strides(local.sizes(), local.strides());
    const at::Tensor placed = load.place(saved, target, trail);
    if (!placed.defined()) return;
    load.commits.emplace_back(
        [whole, gradient = whole.is_same(local) ? placed : front_end_.shard_like(whole, placed)] {
          whole.mutable_grad() = gradient;
        });
  }

  Description optimizer_;
  FrontEnd front_end_;
  Remarks remarks_;
};

}  // namespace

void mark_gradient_as_used(const at::Tensor& param) {
  if (!param.is_leaf()) return;
  const at::Tensor& gradient = param.grad();
  // Autograd may have saved one that is part of a graph, with its version.
  if (!gradient.defined() || gradient.requires_grad()) return;
  const std::int64_t version = version_of(gradient);
  // A wrapper's step marks it again, with nothing in between.
  if (version != kUsedVersion)
    set_version(gradient, version < kUsedVersion ? kUsedVersion : kReusedVersion);
}

std::shared_ptr<Participant> gradients_of(const Member& optimizer, const FrontEnd& front_end) {
  return std::make_shared<Gradients>(optimizer, front_end);
}

}  // namespace optstate::detail
