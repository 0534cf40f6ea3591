// Turns users' own types into values for Checkpoint: plain structs by field name.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <span>

#include "optstate/detail/enumerators.hpp"
#include "optstate/detail/kinds.hpp"
#include "optstate/detail/struct_fields.hpp"

namespace torch::data::samplers {
template <typename BatchRequest>
class Sampler;
struct BatchSize;
}  // namespace torch::data::samplers

namespace optstate::detail {

/// Keeps memory alive that is no live object's. May be null.
using Keepalive = std::shared_ptr<const void>;

/// A tensor over that memory.
at::Tensor view_of_numbers(const void* data, std::size_t count, at::ScalarType dtype,
                           Keepalive owner);

/// `names` is an enum's kEnumerators. A number that has no name stays as it is, and so does one
/// from a file.
Value name_of_enumerator(std::int64_t number, std::span<const std::string_view> names);
Value number_of_enumerator(const Value& saved, std::span<const std::string_view> names);

/// What `save` writes, as nested maps. It shares the tensors' memory.
Value capture_archive(const std::function<void(torch::serialize::OutputArchive&)>& save);

/// Adds what one of libtorch's samplers was built for, which its own archive leaves out.
void describe_sampler(const torch::data::samplers::Sampler<std::vector<std::size_t>>* sampler,
                      torch::serialize::OutputArchive& archive);
void describe_sampler(
    const torch::data::samplers::Sampler<torch::data::samplers::BatchSize>* sampler,
    torch::serialize::OutputArchive& archive);

template <class T>
void save_archived(T& object, torch::serialize::OutputArchive& archive) {
  object.save(archive);
  if constexpr (requires { describe_sampler(&object, archive); })
    describe_sampler(&object, archive);
}

template <Leaf T>
Value encode_leaf(const T& leaf) {
  if constexpr (std::is_enum_v<T> && !GeneratedEnum<T> && !Number<T>) {
    return name_of_enumerator(static_cast<std::int64_t>(leaf), kEnumerators<T>);
  } else {
    return encode(leaf);
  }
}

template <Leaf T>
T decode_leaf(const Value& saved) {
  T leaf{};
  if constexpr (std::is_enum_v<T> && !GeneratedEnum<T> && !Number<T>) {
    decode(number_of_enumerator(saved, kEnumerators<T>), leaf);
  } else {
    decode(Value(saved), leaf);
  }
  return leaf;
}

template <NumberList T>
at::Tensor tensor_of_numbers(const T& numbers, const Keepalive& owner) {
  using Item = typename T::value_type;
  if constexpr (requires { numbers.data(); }) {
    return view_of_numbers(numbers.data(), numbers.size(), dtype_of_number<Item>(), owner);
  } else {
    using Element = std::conditional_t<std::same_as<Item, bool>, char, Item>;
    const auto copy = std::make_shared<std::vector<Element>>(numbers.begin(), numbers.end());
    return view_of_numbers(copy->data(), copy->size(), dtype_of_number<Item>(), copy);
  }
}

/// The result shares the memory of tensors, and borrows that of vectors of numbers.
template <class T>
Value capture(const T& object, const Keepalive& owner = nullptr) {
  if constexpr (HasSaver<T>) {
    using State = std::remove_cvref_t<decltype(Saver<T>::save(object))>;
    const auto state = std::make_shared<const State>(Saver<T>::save(object));
    return capture(*state, state);
  } else if constexpr (Archived<T>) {
    return capture_archive([&](auto& archive) { save_archived(const_cast<T&>(object), archive); });
  } else if constexpr (Leaf<T>) {
    return encode_leaf(object);
  } else if constexpr (Dynamic<T> || std::same_as<T, at::Tensor>) {
    return object;
  } else if constexpr (Optional<T>) {
    return object ? capture(*object, owner) : Value();
  } else if constexpr (NumberList<T>) {
    return tensor_of_numbers(object, owner);
  } else if constexpr (MapLike<T>) {
    Map entries;
    for (const auto& [key, item] : object) entries.insert(key, capture(item, owner));
    return entries;
  } else if constexpr (Sequence<T> || Array<T>) {
    std::conditional_t<Array<T>, Tuple, List> items;
    for (const auto& item : object) items.push_back(capture<typename T::value_type>(item, owner));
    return items;
  } else if constexpr (TupleLike<T>) {
    Tuple items;
    std::apply([&](const auto&... item) { (items.push_back(capture(item, owner)), ...); }, object);
    return items;
  } else if constexpr (PlainStruct<T>) {
    Map fields;
    using Fields = StructFields<T>;
    for_each_index<Fields::kNames.size()>([&](auto i) {
      fields.insert(Fields::kNames[i], capture(std::get<i>(Fields::tie(object)), owner));
    });
    return fields;
  } else {
    static_assert(!DataLoader<T>,
                  "optstate: a data loader hides its position; add a sampler, as \"Resuming a data "
                  "loader\" in docs/reference/cpp.md shows");
    static_assert(
        DataLoader<T>,
        "optstate: a checkpoint cannot hold this type; add a module or an optimizer as an "
        "entry of its own, and for anything else specialize optstate::Saver");
    return {};
  }
}

}  // namespace optstate::detail
