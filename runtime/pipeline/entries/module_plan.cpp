// Matching a module's tensors to the saved ones.
#include <unordered_map>
#include <unordered_set>

#include "pipeline/entries/module.hpp"
#include "pipeline/load/unmatched.hpp"
#include "state/pieces.hpp"
#include "state/renaming.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

Value fitted_tensor(const Value& saved, const at::Tensor& live, const std::string& name,
                    Load& load) {
  const std::optional<TensorInfo> info = info_of(saved);
  if (!info || info->sparse != live.is_sparse()) {
    raise(mismatch(Code::wrong_type, {}, "is", to_string(saved),
                   live.is_sparse() ? "a sparse tensor" : "a dense tensor"));
  }
  if (info->shape != live.sizes() && load.resizes.policy_for(live) == OptionPolicy::require_equal) {
    if (info->shape.size() == live.sizes().size()) load.cures.insert(kShapeCure);
    raise(mismatch(Code::wrong_shape, {}, "has shape", shape_text(info->shape),
                   shape_text(live.sizes())));
  }
  return in_live_dtype(saved, live.scalar_type(), {name}, load);
}

class ModulePlanner {
 public:
  ModulePlanner(const NamedTensors& live, const ModulePlan& plan, Load& load)
      : live_(live), plan_(plan), load_(load) {
    for (const auto& [name, tensor] : live.items) {
      if (plan.own.contains(name) || is_migrating(name)) own_[tensor.unsafeGetTensorImpl()];
    }
  }

  Map run(Map& saved) {
    check_base();
    Problems collisions;
    load_.record_renames(apply_renames(saved, load_.renamer(), collisions));
    load_.add(std::move(collisions));
    match(saved);
    // A tied tensor's other names must not bring its old values back.
    for (const auto& [name, tensor] : live_.items) {
      const auto tied = own_.find(tensor.unsafeGetTensorImpl());
      if (tied != own_.end() && tied->second) given_.insert(name, *tied->second);
    }
    for (const auto& [key, value] : saved) {
      if (!plan_.migrating.empty() && is_migrating(key_text(key))) given_.insert(key, value);
    }
    if (load_.wants_data() && !given_.empty())
      load_.read_now(LoadMode::direct,
                     [&](const TensorReplacer& read) { replace_tensors(given_, read); });
    return std::move(given_);
  }

 private:
  bool is_migrating(const std::string& name) const {
    return std::ranges::any_of(plan_.migrating, [&](const std::string& part) {
      return part.empty() || name.starts_with(part + ".");
    });
  }

  // A shard's local tensor takes no gradient.
  bool is_parameter(const at::Tensor& tensor) const {
    return tensor.requires_grad() ||
           load_.current().member->about.shards.contains(tensor.unsafeGetTensorImpl());
  }

  void check_base() {
    report_unmatched({}, plan_.only_in_saved_base, {}, "the module's base model",
                     /*suggest=*/false, load_);
    for (const Problem& difference : plan_.base_differences) {
      const auto tensor = std::ranges::find(live_.items, key_text(difference.path.front().key),
                                            &NamedTensors::Item::first);
      const bool is_allowed =
          difference.code == Code::wrong_dtype
              ? load_.options.allow_casts
              : load_.resizes.policy_for(tensor->second) != OptionPolicy::require_equal;
      is_allowed ? load_.note(difference) : load_.add(difference);
    }
  }

  void match(Map& saved) {
    std::vector<bool> claimed(saved.size());
    std::vector<std::size_t> positions;  // Of the parameters.
    std::unordered_set<const c10::TensorImpl*> filled;
    for (const NamedTensors::Item& item : live_.items) {
      const std::size_t position = saved.position(item.first);
      if (position == saved.size() || !item.second.defined()) continue;
      claimed[position] = true;
      if (is_parameter(item.second) && !filled.contains(item.second.unsafeGetTensorImpl()))
        positions.push_back(position);
      filled.insert(item.second.unsafeGetTensorImpl());
      load_.attempt(Trail(item.first),
                    [&] { take(item.first, item.second, saved.begin()[position].second); });
      load_.report.loaded.push_back(load_.labelled(item.first));
    }
    if (!std::ranges::is_sorted(positions)) load_.reordered.push_back(load_.current().member);
    // A tied tensor needs only one of its names: safetensors files drop the others.
    std::vector<std::string> missing;
    for (const auto& [name, tensor] : live_.items) {
      if (tensor.defined() && !filled.contains(tensor.unsafeGetTensorImpl()) &&
          !plan_.left_out.contains(name))
        missing.push_back(name);
    }
    std::vector<std::string> unexpected;
    for (std::size_t position = 0; position < saved.size(); ++position) {
      if (!claimed[position]) unexpected.push_back(key_text(saved.begin()[position].first));
    }
    for (std::vector<std::string>* names : {&missing, &unexpected})
      std::erase_if(*names, [&](const std::string& name) { return is_migrating(name); });
    report_unmatched(missing, unexpected, {}, "the module", /*suggest=*/true, load_);
  }

  void take(const std::string& name, const at::Tensor& live, Value& saved) {
    const bool is_checked = !plan_.any_shape.contains(name) && !is_migrating(name);
    if (is_checked) saved = fitted_tensor(saved, live, name, load_);
    const bool is_resized = is_checked && info_of(saved)->shape != live.sizes();
    const auto own = own_.find(live.unsafeGetTensorImpl());
    if (is_resized) load_.resizes.stage(saved, live, Trail(name), load_, own != own_.end());
    if (own == own_.end()) {
      if (!is_resized)
        load_.place(saved, {.device = live.device(), .live = live, .keep_identity = true},
                    Trail(name));
      return;
    }
    if (live.is_meta())
      fail(Code::unsupported,
           "belongs on the meta device, which holds no data; call to_empty() first");
    given_[name] = is_resized ? in_future_shape(saved, live) : saved;
    if (!own->second) own->second = given_.at(name);
  }

  // The module's own code takes only the shape that the tensor then has.
  Value in_future_shape(const Value& saved, const at::Tensor& live) {
    if (load_.resizes.policy_for(live) != OptionPolicy::keep_live || !load_.wants_data())
      return saved;
    const Box box = overlap_of(info_of(saved)->shape, live.sizes());
    Value part = window(saved, box);
    load_.read_now(LoadMode::direct, [&](const TensorReplacer& read) { part = read(part); });
    const at::Tensor whole = live.detach().to(at::kCPU, /*non_blocking=*/false, /*copy=*/true);
    view_of(whole, box).copy_(part.as<at::Tensor>());
    return whole;
  }

  const NamedTensors& live_;
  const ModulePlan& plan_;
  Load& load_;
  // The tensors that its own code loads, each with the first saved value under any of its names.
  std::unordered_map<const c10::TensorImpl*, std::optional<Value>> own_;
  Map given_;
};

}  // namespace

Map plan_module(Map& saved, const NamedTensors& live, const ModulePlan& plan, Load& load) {
  const std::size_t earlier_problems = load.problem_count();
  load.hear_remarks();
  Map given = ModulePlanner(live, plan, load).run(saved);
  if (load.problem_count() > earlier_problems && !plan.hint.empty()) load.hint = plan.hint;
  return given;
}

}  // namespace optstate::detail
