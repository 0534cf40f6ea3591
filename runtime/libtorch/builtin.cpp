// libtorch's accessors have the schemas' names, so only what it cannot do is spelt out.
#include "libtorch/builtin.hpp"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "optstate/schemas/adagrad.hpp"
#include "optstate/schemas/adam.hpp"
#include "optstate/schemas/adamw.hpp"
#include "optstate/schemas/lbfgs.hpp"
#include "optstate/schemas/rmsprop.hpp"
#include "optstate/schemas/sgd.hpp"

namespace optstate::detail {
namespace {

template <class S, class OptimizerClass, class Options, class State, class... Links>
BuiltinAdapter builtin(const Links&... links) {
  const Binding binding =
      bind<S, OptimizerClass, Options, State>(require_option<"maximize">("not maximize"), links...);
  return {&typeid(OptimizerClass), Access::adapter(binding)};
}

}  // namespace

std::span<const BuiltinAdapter> builtin_adapters() {
  namespace t = torch::optim;
  namespace s = schemas;
  static const std::array adapters = {
      builtin<s::sgd::SGD, t::SGD, t::SGDOptions, t::SGDParamState>(),
      builtin<s::adam::Adam, t::Adam, t::AdamOptions, t::AdamParamState>(
          require_option<"decoupled_weight_decay">(
              "not decoupled_weight_decay or weight_decay == 0")),
      builtin<s::adamw::AdamW, t::AdamW, t::AdamWOptions, t::AdamWParamState>(
          require_option<"decoupled_weight_decay">("decoupled_weight_decay or weight_decay == 0")),
      builtin<s::adagrad::Adagrad, t::Adagrad, t::AdagradOptions, t::AdagradParamState>(),
      builtin<s::rmsprop::RMSprop, t::RMSprop, t::RMSpropOptions, t::RMSpropParamState>(),
      builtin<s::lbfgs::LBFGS, t::LBFGS, t::LBFGSOptions, t::LBFGSParamState>(),
  };
  return adapters;
}

}  // namespace optstate::detail
