// Live tensors that were saved with another shape, and what a load's policies make of them.
#pragma once

#include <map>

#include "pipeline/participant.hpp"
#include "state/box.hpp"
#include "state/failure.hpp"

namespace optstate::detail {

class Load;

/// The part that two shapes have in common. Throws Error if their ranks differ.
Box overlap_of(at::IntArrayRef saved, at::IntArrayRef live);

inline constexpr const char* kShapeCure =
    "if a shape changed on purpose, name the tensor in the option shape_policies: keep_live loads "
    "the part that fits, and take_saved resizes it";

class Resizes {
 public:
  /// Adds a problem for each policy whose name no member has.
  void read_policies(const std::vector<Member>& members, Load& load);
  /// Whether any tensor might change, so that optimizers must be staged after what holds weights.
  bool are_possible() const { return are_possible_; }

  OptionPolicy policy_for(const at::Tensor& live) const;

  /// Applies the tensor's policy to weights of its dtype, and places them. Under `leave_unfilled`
  /// it only arranges the change of shape, and the caller sees to the values.
  void stage(const Value& saved, const at::Tensor& live, const Trail& trail, Load& load,
             bool leave_unfilled = false);

  /// Gives each tensor its new shape, and its old one back.
  void apply();
  void undo() const;

  /// What `live` is about to become: a tensor of its new shape, or itself.
  const at::Tensor& future_of(const at::Tensor& live) const;
  /// Null unless stage() has seen it.
  const c10::DimVector* saved_shape_of(const at::Tensor& live) const;

 private:
  struct Resize {
    c10::DimVector saved_shape;
    Value source;
    // These are for a tensor that takes the saved shape.
    at::Tensor live{};
    at::Tensor future{};
    at::Tensor old_data{};
    at::Tensor old_grad{};
  };

  OptionPolicy default_ = OptionPolicy::require_equal;
  bool are_possible_ = false;
  std::map<const void*, OptionPolicy> policies_;
  std::map<const void*, Resize> staged_;
};

}  // namespace optstate::detail
