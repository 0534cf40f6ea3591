#include "pipeline/whole/gradients.hpp"

#include <algorithm>

#include "pipeline/load/staging.hpp"
#include "schema/check_tensor.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

// The mark is a value of the gradient's version counter that no count of writes reaches. A table
// of addresses could not tell a new gradient from a freed one, and a weak reference makes
// Module.to() fail.
constexpr std::int64_t kUsedVersion = 1 << 30;

std::int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

class Gradients final : public Participant {
 public:
  Gradients(const Member& optimizer, const FrontEnd& front_end)
      : optimizer_(optimizer.about), front_end_(front_end) {}

  Description describe() override { return {.role = Role::implied, .tensors = optimizer_.tensors}; }

  Entry capture(const SaveOptions& /*options*/) override {
    Map gradients;
    bool may_all_be_zeroed = true;
    for_each_param([&](const std::string& name, const at::Tensor& local, const at::Tensor& whole) {
      const at::Tensor& gradient = whole.grad();
      if (!gradient.defined() || version_of(gradient) == kUsedVersion) return;
      const at::Tensor part =
          whole.is_same(local) ? gradient : front_end_.local_of(gradient, whole);
      if (!part.defined() || !(part.is_sparse() || is_plain_dense(part))) {
        remarks_.warnings = {"the gradient of " + name + " is no plain tensor, and is not saved"};
        return;
      }
      may_all_be_zeroed = may_all_be_zeroed && version_of(gradient) == kUsedVersion + 1;
      gradients.insert(name, part.detach());
    });
    // zero_grad() may leave zeros behind.
    const auto is_zero = [](const auto& item) {
      const auto& tensor = item.second.template as<at::Tensor>();
      return !(tensor.is_sparse() ? tensor._values() : tensor).any().template item<bool>();
    };
    return may_all_be_zeroed && std::ranges::all_of(gradients, is_zero) ? Map() : gradients;
  }

  void plan(Entry& saved, Load& load) override {
    Map& gradients = std::get<Value>(saved).as<Map>();
    Problems collisions;  // The optimizer itself reports those, and any name that does not match.
    apply_renames(gradients, load.renamer(), collisions);
    for_each_param([&](const std::string& name, const at::Tensor& local, const at::Tensor& whole) {
      const Value* const value = gradients.find(name);
      const std::optional<TensorInfo> info = value != nullptr ? info_of(*value) : std::nullopt;
      if (value != nullptr && value->is<None>())
        load.warn(
            "each rank had its own gradients, which load only on as many ranks; the "
            "unfinished accumulation is dropped");
      if (info && info->shape == load.resizes.future_of(local).sizes()) {
        restore(*value, local, whole, Trail(name), load);
      } else if (whole.grad().defined()) {
        drop(whole, load);
      }
    });
  }

  Remarks take_remarks() override { return std::exchange(remarks_, {}); }

 private:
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
  if (!gradient.defined() || gradient.is_inference() || gradient.requires_grad()) return;
  c10::VariableVersion(gradient.unsafeGetTensorImpl()->version_counter()).set_version(kUsedVersion);
}

std::shared_ptr<Participant> gradients_of(const Member& optimizer, const FrontEnd& front_end) {
  return std::make_shared<Gradients>(optimizer, front_end);
}

}  // namespace optstate::detail
