#pragma once

#include <memory>
#include <span>
#include <typeinfo>

#include "optstate/detail/adapter.hpp"

namespace optstate::detail {

struct BuiltinAdapter {
  const std::type_info* type;
  std::shared_ptr<const Adapter> adapter;
};

/// For libtorch's six optimizers.
std::span<const BuiltinAdapter> builtin_adapters();

/// Null once the optimizer was moved from.
std::unique_ptr<Adapter::Options>& defaults_of(torch::optim::Optimizer& optimizer);

}  // namespace optstate::detail
