// The kinds of C++ type that a Checkpoint tells apart.
#pragma once

#include <torch/optim/optimizer.h>

#include <tuple>
#include <type_traits>
#include <utility>

#include "optstate/detail/convert.hpp"
#include "optstate/saver.hpp"

namespace optstate::detail {

template <class T>
concept HasSaver = requires(const T& object) { Saver<T>::save(object); };

template <class T>
concept Module = requires(T& module) {
  module.named_parameters();
  module.named_buffers();
};

template <class T>
concept ModuleHolder = Module<typename T::ContainedType>;

template <class T>
concept SmartPointer = requires(std::remove_const_t<T>& pointer) {
  { pointer.get() } -> std::same_as<typename T::element_type*>;
  pointer.reset();
};

/// Modules and optimizers have these methods too, and are entries of their own.
template <class T>
concept Archived =
    !Module<T> && !std::derived_from<T, torch::optim::Optimizer> &&
    requires(T& object, torch::serialize::OutputArchive& out, torch::serialize::InputArchive& in) {
      object.save(out);
      object.load(in);
    };

template <class T>
concept Sampler = Archived<T> && requires(T& sampler) { sampler.next(1); };

template <class T>
concept DataLoader = requires(T& loader) {
  loader.join();
  loader.options().workers;
};

template <class T>
concept Number = (std::is_arithmetic_v<T> && sizeof(T) <= 8) || std::same_as<T, std::byte>;

template <class T>
concept Leaf =
    Number<T> || std::is_enum_v<T> || std::same_as<T, std::string> || std::same_as<T, Bytes>;

template <class T>
concept Dynamic = std::same_as<T, Value> || std::same_as<T, Map> || std::same_as<T, List> ||
                  std::same_as<T, Tuple>;

template <class T>
concept TupleLike = requires { std::tuple_size<T>::value; };

template <class T>
concept Array = TupleLike<T> && requires(T& array) { array.data(); };

/// The most items that a container has whose changes a report lists.
inline constexpr std::size_t kShortList = 32;

/// Saved as one tensor.
template <class T>
concept NumberList = Number<typename T::value_type> && !HasSaver<typename T::value_type> &&
                     (Sequence<T> || (Array<T> && std::tuple_size<T>::value > kShortList));

template <Number T>
constexpr at::ScalarType dtype_of_number() {
  constexpr bool kSigned = std::is_signed_v<T>;
  if (std::same_as<T, bool>) return at::kBool;
  if (std::floating_point<T>) return sizeof(T) == 4 ? at::kFloat : at::kDouble;
  if (sizeof(T) == 1) return kSigned ? at::kChar : at::kByte;
  if (sizeof(T) == 2) return kSigned ? at::kShort : at::kUInt16;
  if (sizeof(T) == 4) return kSigned ? at::kInt : at::kUInt32;
  return kSigned ? at::kLong : at::kUInt64;
}

template <class T>
concept PlainStruct = std::is_class_v<T> && std::is_aggregate_v<T>;

template <std::size_t Count, class Function>
void for_each_index([[maybe_unused]] Function function) {
  [&]<std::size_t... I>(std::index_sequence<I...>) {
    (function(std::integral_constant<std::size_t, I>()), ...);
  }(std::make_index_sequence<Count>());
}

}  // namespace optstate::detail
