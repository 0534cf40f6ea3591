// The customization point for types that Checkpoint cannot walk by itself.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <functional>
#include <locale>
#include <sstream>
#include <stdexcept>
#include <string>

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
template <class T>
struct Saver {};

/// Restores the state of the generator that the handle refers to, the default one included.
template <>
struct Saver<at::Generator> {
  static at::Tensor save(const at::Generator& generator);
  static std::function<void()> load(at::Generator& generator, const at::Tensor& saved);
};

namespace detail {
template <class T>
concept RandomEngine = requires(T engine, std::iostream& stream) {
  typename T::result_type;
  engine.discard(1);
  stream << engine;
  stream >> engine;
};
}  // namespace detail

/// The standard random engines, through the text form that the standard defines.
template <detail::RandomEngine Engine>
struct Saver<Engine> {
  static std::string save(const Engine& engine) {
    std::ostringstream text;
    text.imbue(std::locale::classic());
    text << engine;
    return text.str();
  }

  static auto load(Engine& engine, const std::string& saved) {
    std::istringstream text(saved);
    text.imbue(std::locale::classic());
    Engine restored = engine;
    if (!(text >> restored) || save(restored) != saved) {
      throw std::invalid_argument("is the state of another kind of random engine");
    }
    return [&engine, restored] { engine = restored; };
  }
};

}  // namespace optstate
