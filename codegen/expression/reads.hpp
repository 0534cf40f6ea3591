#pragma once

#include <string_view>
#include <vector>

#include "expression/expression.hpp"
#include "optstate/detail/spec.hpp"

namespace optstate::expression {

/// The fields that a rule can name, each list in its table's order.
struct Names {
  using List = std::vector<std::string_view>;
  List self{};
  List constants{};
  List group{};
  List global{};
  List tensors{};  // Among `self`.

  bool hides(std::string_view name) const;
};

/// A table's own fields hide constants, and both hide `param`, `params`, `group`, `global`,
/// `index`, `outer`, `eye` and the dtypes.
detail::Reads reads_of(const Node& rule, const Names& names);

/// For a tensor's `init`: whether this part of it stands for a tensor, and not for a number.
bool is_tensor_valued(const Node& node, const Names& names);

}  // namespace optstate::expression
