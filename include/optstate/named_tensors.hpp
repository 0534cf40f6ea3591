#pragma once

#include <ATen/core/Tensor.h>

#include <initializer_list>
#include <iterator>
#include <string>
#include <utility>
#include <vector>

namespace optstate {
namespace detail {

template <class Item>
concept OrderedDictItem = requires(const Item& item) {
  std::string(item.key());
  { item.value() } -> std::convertible_to<at::Tensor>;
};

template <class Item>
concept ScriptItem = requires(const Item& item) {
  std::string(item.name);
  { item.value } -> std::convertible_to<at::Tensor>;
};

template <class Item>
concept NamedPair = requires(const Item& item) {
  std::string(std::get<0>(item));
  { std::get<1>(item) } -> std::convertible_to<at::Tensor>;
};

template <class Range,
          class Item = std::remove_cvref_t<decltype(*std::begin(std::declval<const Range&>()))>>
concept NamedRange = OrderedDictItem<Item> || NamedPair<Item> || ScriptItem<Item>;

}  // namespace detail

/// A parameter type that takes any range of names and tensors: named_parameters(), a map, a
/// vector of pairs or a braced list.
struct NamedTensors {
  using Item = std::pair<std::string, at::Tensor>;

  NamedTensors() = default;
  NamedTensors(std::initializer_list<Item> list) : items(list) {}

  template <class Range>
    requires(!std::same_as<std::remove_cvref_t<Range>, NamedTensors> &&
             requires(Range& range) { std::begin(range); })
  NamedTensors(Range&& range) {
    for (const auto& item : range) {
      using Found = std::remove_cvref_t<decltype(item)>;
      static_assert(
          detail::OrderedDictItem<Found> || detail::NamedPair<Found> || detail::ScriptItem<Found>,
          "optstate: pass names with the tensors, such as model->named_parameters()");
      if constexpr (detail::OrderedDictItem<Found>) {
        items.emplace_back(std::string(item.key()), item.value());
      } else if constexpr (detail::ScriptItem<Found>) {
        items.emplace_back(item.name, item.value);
      } else if constexpr (detail::NamedPair<Found>) {
        items.emplace_back(std::string(std::get<0>(item)), std::get<1>(item));
      }
    }
  }

  std::vector<Item> items;
};

}  // namespace optstate
