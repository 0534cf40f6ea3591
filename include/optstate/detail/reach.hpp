// How a Checkpoint finds its objects again, or learns that they are gone.
#pragma once

#include <functional>
#include <memory>

#include "optstate/detail/access.hpp"
#include "optstate/detail/adapter.hpp"
#include "optstate/detail/kinds.hpp"

namespace optstate::detail {

/// Throws Error if the object is known to be gone.
template <class T>
using Reach = std::function<T&()>;

[[noreturn]] void throw_destroyed();
[[noreturn]] void throw_empty_pointer();

/// Watches libtorch's six classes and optstate::Optimizer.
LifeWatch watch_optimizer(torch::optim::Optimizer& optimizer);

template <class T>
Reach<T> borrowed(T& object) {
  LifeWatch watch;
  if constexpr (requires { Access::watch(object); }) {
    watch = Access::watch(object);
  } else if constexpr (std::derived_from<T, torch::optim::Optimizer> && !std::is_const_v<T>) {
    watch = watch_optimizer(object);
  } else if constexpr (requires { object.weak_from_this(); }) {
    watch = LifeWatch(object.weak_from_this());
  }
  return [watch, address = &object]() -> T& {
    if (watch.has_ended()) throw_destroyed();
    return *address;
  };
}

template <class T>
Reach<T> owned(T object) {
  return [kept = std::make_shared<T>(std::move(object))]() -> T& { return *kept; };
}

/// What a holder or a smart pointer has now, or else the object itself.
template <class T>
auto& pointee(T& object) {
  if constexpr (ModuleHolder<T>) {
    if (object.is_empty()) throw_empty_pointer();
    return *object.ptr();
  } else if constexpr (SmartPointer<T>) {
    if (!object) throw_empty_pointer();
    return *object;
  } else {
    return object;
  }
}

template <class T>
using Pointee = std::remove_reference_t<decltype(pointee(std::declval<T&>()))>;

}  // namespace optstate::detail
