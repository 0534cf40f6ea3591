// The customization point for types that Checkpoint cannot walk by itself.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <functional>

#include "optstate/detail/standard_savers.hpp"

namespace optstate {

/// Specialize this for your type:
///
///   template <>
///   struct optstate::Saver<Sampler> {
///     // Returns anything that a Checkpoint can hold, such as a plain struct.
///     static Position save(const Sampler& sampler);
///     // Runs before anything changes, and may throw to refuse the load. It returns the change,
///     // which must not throw.
///     static auto load(Sampler& sampler, Position saved) {
///       return [&sampler, saved] { sampler.seek(saved); };
///     }
///   };
///
/// The standard random engines and distributions, sets, paths and durations have one already.
template <class T>
struct Saver : detail::StandardSaver<T> {};

/// Restores the state of the generator that the handle refers to, the default one included.
template <>
struct Saver<at::Generator> {
  static at::Tensor save(const at::Generator& generator);
  static std::function<void()> load(at::Generator& generator, const at::Tensor& saved);
};

}  // namespace optstate
