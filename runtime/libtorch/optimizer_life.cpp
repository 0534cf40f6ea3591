// Tells when an optimizer is destroyed, which libtorch's classes do not say.
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "libtorch/builtin.hpp"
#include "optstate/detail/reach.hpp"

namespace optstate::detail {
namespace {

// Derived classes may name a protected member, and the pointer then works on any optimizer.
struct DefaultsAccess : torch::optim::Optimizer {
  static constexpr auto kDefaults = &DefaultsAccess::defaults_;
};

// Takes the place of the optimizer's defaults, and so dies with it. Its clones are plain options.
template <class Options>
struct WatchedDefaults final : Options {
  explicit WatchedDefaults(std::unique_ptr<Adapter::Options> defaults)
      : Options(static_cast<const Options&>(*defaults)), original(std::move(defaults)) {}

  std::unique_ptr<Adapter::Options> original;  // Someone may have a reference to it.
  Lifetime lifetime;
};

// The exact class only, since a subclass may keep its own reference to the defaults.
template <class OptimizerClass, class Options>
void watch_if(torch::optim::Optimizer& optimizer, LifeWatch& watch) {
  std::unique_ptr<Adapter::Options>& defaults = defaults_of(optimizer);
  if (typeid(optimizer) != typeid(OptimizerClass) || defaults == nullptr) return;
  if (const Adapter::Options& now = *defaults; typeid(now) == typeid(Options))
    defaults = std::make_unique<WatchedDefaults<Options>>(std::move(defaults));
  if (const auto* watched = dynamic_cast<const WatchedDefaults<Options>*>(defaults.get()))
    watch = watched->lifetime.watch();
}

}  // namespace

std::unique_ptr<Adapter::Options>& defaults_of(torch::optim::Optimizer& optimizer) {
  return optimizer.*DefaultsAccess::kDefaults;
}

LifeWatch watch_optimizer(torch::optim::Optimizer& optimizer) {
  if (const auto* own = dynamic_cast<const CarriesSchema*>(&optimizer)) return Access::watch(*own);
  namespace t = torch::optim;
  LifeWatch watch;
  watch_if<t::SGD, t::SGDOptions>(optimizer, watch);
  watch_if<t::Adam, t::AdamOptions>(optimizer, watch);
  watch_if<t::AdamW, t::AdamWOptions>(optimizer, watch);
  watch_if<t::Adagrad, t::AdagradOptions>(optimizer, watch);
  watch_if<t::RMSprop, t::RMSpropOptions>(optimizer, watch);
  watch_if<t::LBFGS, t::LBFGSOptions>(optimizer, watch);
  return watch;
}

}  // namespace optstate::detail
